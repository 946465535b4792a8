"""Softmax and the norms: kernels that summarise each row, and then rewrite it."""
