"""The objects of a run: what each saves, and how it is compared and restored."""
