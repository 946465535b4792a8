"""Softmax, layer norm and RMS norm, with their gradients: kernels that reduce each row."""
