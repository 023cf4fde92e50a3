"""Turning a dense gradient program into one that yields lookups."""
