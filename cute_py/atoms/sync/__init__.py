"""Barriers, fences and warp-level exchanges."""
