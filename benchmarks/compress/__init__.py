"""These recipes run `hybridlink compress` on word problems, on a CPU and on one GPU."""
