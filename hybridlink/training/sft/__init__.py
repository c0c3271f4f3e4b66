"""HybridSFT teaches a model the hybrid format in three stages."""
