"""The checks in every run. Each computes something again and compares the bits."""
