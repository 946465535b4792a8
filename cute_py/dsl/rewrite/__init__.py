"""Source-to-source transformation of Python functions, as in AutoGraph.

`control_flow` rewrites what a traced value cannot overload (`if`, `for`, `and`) into calls of
`dsl.control`. `instrument` adds calls of `dsl.state` at each read and write. `recompile` finds a
function's source, applies them, and compiles the result with the original's line numbers, globals
and closure. Nothing here runs the function.
"""
