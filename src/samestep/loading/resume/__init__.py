"""Brings a script's loop and its data code back to a checkpoint's place."""
