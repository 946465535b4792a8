"""Race detection by happens-before, so that a verdict does not depend on which thread ran first.

The models of synchronising instructions pass vector clocks between warps (`clocks`). Shadow memory
holds each cell's earlier accesses (`shadow`), and each new access must follow those (`events`).
An asynchronous access is recorded when it is issued, and told later when it completes: at a
thread's wait, or at some count of a `Timeline`.
"""
