"""Tensors in a kernel: in global memory, shared memory and registers."""
