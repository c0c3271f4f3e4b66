"""HybridSFT and HybridRL share the run folder, tracking, sharding and estimates."""
