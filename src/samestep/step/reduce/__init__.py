"""The tree, a process's own sums, and the reductions built on them."""
