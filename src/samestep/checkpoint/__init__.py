"""Saving and resuming: the format, atomic writing and resharding."""
