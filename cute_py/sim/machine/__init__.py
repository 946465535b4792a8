"""The simulated GPU: its warps, memories and registers, and the warp scheduler."""
