"""A lowered kernel as CUDA C++ with inline PTX."""
