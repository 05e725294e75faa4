"""Checks on hooks' arguments. From a config file, any value can arrive in any place."""

from samestep.arguments import location, number
from samestep.arguments import stated_flag as flag

__all__ = ["flag", "location", "number"]
