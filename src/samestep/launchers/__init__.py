"""Variables in, placement out. Imports no torch."""
