"""Copies that change a tensor's layout: transposes and `relayout`."""
