"""The operations that issue instructions: copies, MMAs, atomics and inline PTX."""
