"""Random generators, keyed by what is being drawn."""
