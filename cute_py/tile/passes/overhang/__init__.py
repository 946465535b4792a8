"""Keeping the elements that do not exist out of results."""
