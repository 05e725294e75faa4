"""The kinds of dataset that a loader takes, and how each is recognised again."""
