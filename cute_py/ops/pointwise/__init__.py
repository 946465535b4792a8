"""Elementwise kernels, which read and write each element once at the speed of a copy."""
