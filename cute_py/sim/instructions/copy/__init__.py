"""Models of the instructions that move data."""
