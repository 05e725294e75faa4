"""Finds state that users' code carries from one call to the next, and that so follows the process."""
