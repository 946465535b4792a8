"""Instructions that move data, their atoms, and tiled copies."""
