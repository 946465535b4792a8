"""Tracking the Python state that a trace reads and changes, as TorchDynamo does.

While tracing, each function of the user's is replaced by an instrumented copy, which reports its
reads, writes and calls through `hooks` to the trace's `Tracker`. A read of external state,
which existed before the trace, leaves a guard; a later call whose guards fail is traced again. A
write to an object that is older than a run-time branch is a side effect, which `dsl.control`
refuses. A value that escapes to uninstrumented code is guarded whole (`escapes`), and a read that
no guard can check, such as that of a clock, is refused (`volatile`).
"""
