"""Refusing simulations that would take too long, or never end."""
