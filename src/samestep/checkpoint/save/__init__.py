"""When to save, and writing in the background."""
