"""Turning a dense optimizer into rules for single rows."""
