import pytest


def slow(*values):
    """A case that `make test-slow` runs, beside a cheaper one of its kind that CI runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
