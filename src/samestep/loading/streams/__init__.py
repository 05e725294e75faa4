"""Iterable datasets, read whole by every process or split among micro-batches."""
