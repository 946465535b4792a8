"""The operations of the tile language."""
