"""Collects refusals and warnings, so that many cases can run in one launch."""

import warnings
from contextlib import contextmanager

import samestep as ss


@contextmanager
def promise_warnings():
    """A list that has the messages of waived causes once the block has ended. Only rank 0 gets any."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if issubclass(each.category, ss.PromiseWarning)]


def refusal_of(function, *arguments, **options):
    """The message of the PromiseError that the call raises, or None."""
    try:
        function(*arguments, **options)
    except ss.PromiseError as error:
        return str(error)
    return None
