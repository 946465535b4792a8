"""The fast path of a repeated call, and the calls that torch has to see."""
