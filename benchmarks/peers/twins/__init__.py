"""Twelve kernels in Triton 3.6, written for the H100, to compare cute_py's against.

Each kernel's module has `CONFIGS`, and `run(*inputs, **config)`, which returns a tuple of new
tensors and can be captured in a CUDA graph. `benchmarks.gallery.cases` has their shapes, inputs and
references.

Inputs are contiguous unless stated. A row that TMA reads is a multiple of 16 bytes long.
A model's own sizes are `constexpr`, so the compiler knows each row's alignment.
"""
