"""The integers of a layout: Python's, run-time ones and SymPy expressions."""
