"""Schedulers and loaders that the loop uses, and that the script did not list in `Checkpoints`."""
