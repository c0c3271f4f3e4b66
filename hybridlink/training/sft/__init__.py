"""HybridSFT: three stages that teach a model the hybrid format."""
