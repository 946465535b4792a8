"""NVRTC, nvdisasm, and the disk cache of their output."""
