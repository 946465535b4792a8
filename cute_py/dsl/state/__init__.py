"""Watching the Python state that a trace reads and changes.

`instrument` makes the user's functions report to the trace's `Recorder`, through `hooks`. A read
of state from outside the trace leaves a guard, which each later call checks. A change to an object
that is older than a run-time branch leaves an entry in a journal, which the branch checks.
"""
