"""`printf` and `breakpoint` in kernels."""
