"""Tile statements, which stand among the thread-level ones in a kernel's IR."""
