"""The kernels of `attention`, which keep its scores out of memory as FlashAttention does."""
