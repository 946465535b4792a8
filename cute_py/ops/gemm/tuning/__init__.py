"""The choice of the Hopper GEMM's configuration, for `matmul` and the convolutions."""
