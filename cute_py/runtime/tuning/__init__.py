"""Timing kernels, and choosing among configurations by their times."""
