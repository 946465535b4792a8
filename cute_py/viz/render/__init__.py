"""Scenes, and their rendering as SVG or text."""
