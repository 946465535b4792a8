"""Questions about a recorded kernel, which change nothing in it."""
