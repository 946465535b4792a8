"""Race detection by happens-before, so that a verdict does not depend on who ran first.

`clocks` tracks what each thread knows of the others, `shadow` what each cell has seen, and `events`
compares the two. The models of synchronising instructions pass `VectorClock` between clocks.

An asynchronous instruction calls `Access.begin` when it is issued, and tells the event that it gets
when it is over: at a thread's wait, or at some count of a `Timeline`.
"""
