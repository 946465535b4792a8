"""Barriers, fences, mbarriers, and the full and empty barriers of a pipeline."""
