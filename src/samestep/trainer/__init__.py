"""A thin loop over `Step` and `Loader`, and the hooks that it calls."""
