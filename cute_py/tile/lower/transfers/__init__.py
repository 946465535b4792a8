"""What goes on beside the arithmetic: stages, TMA stores, prefetches and a producer's mail."""
