"""The scene for each kind of thing that can be drawn."""
