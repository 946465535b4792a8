"""Shuffles, votes, reductions and scans over a warp, a block or a cluster."""
