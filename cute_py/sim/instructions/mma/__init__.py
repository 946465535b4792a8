"""Models of the matrix instructions."""
