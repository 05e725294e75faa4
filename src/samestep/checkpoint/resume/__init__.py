"""Going on from a checkpoint."""
