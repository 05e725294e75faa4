"""Owners and their updates."""
