"""Convolutions, as implicit GEMMs: the GEMM's kernels on an `Im2col`."""
