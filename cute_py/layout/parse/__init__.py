"""Layouts from text, as CuTe and its relatives print them."""
