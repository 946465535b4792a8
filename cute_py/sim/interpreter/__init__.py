"""The interpreter, which turns statements into functions of a warp."""
