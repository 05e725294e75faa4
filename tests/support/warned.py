"""Collects PromiseWarnings, and runs many cases in one launch."""

import warnings
from contextlib import contextmanager

import samestep as ss


@contextmanager
def promise_warnings():
    """A list that has their messages once the block has ended. Only rank 0 gets any."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if issubclass(each.category, ss.PromiseWarning)]
