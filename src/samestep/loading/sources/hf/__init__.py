"""Splits a Hugging Face stream, and makes it resume exactly. Imported only when given one.

`datasets` has no public way to either, so this reads the tree of steps behind an `IterableDataset`.
"""
