"""Matrix instructions, their atoms, and tiled MMAs."""
