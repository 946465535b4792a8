"""Models of `printf` and breakpoints."""
