"""Models of barriers, fences and warp-level exchanges."""
