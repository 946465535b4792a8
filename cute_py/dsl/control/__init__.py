"""Control flow on traced values: what rewritten `if`, `for`, `while`, `assert` and `return` call.

A test of a Python value runs as in Python. A test of a traced value records a statement of the
kernel, and each arm or loop body is traced once. At a merge point, a variable that differs between
the paths gets a phi (`phi`), as does a loop-carried value; one between tensors of different memory
is a switch (`switching`). `break`, `continue` and `return` raise a `Jump`, which the enclosing
scopes record (`scopes`). Python's own state cannot follow run-time paths, so changing it under a
run-time condition is refused (`side_effects`).
"""
