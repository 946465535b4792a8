"""From operations on tiles to thread-level code."""
