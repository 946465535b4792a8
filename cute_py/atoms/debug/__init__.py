"""Instructions that print, break or trap."""
