"""Questions about a recorded kernel, which change nothing in it."""

from cute_py.ir.analysis.dataflow import ForwardAnalysis as ForwardAnalysis
from cute_py.ir.analysis.definite_assignment import check_written as check_written
from cute_py.ir.analysis.magnitudes import (
    Magnitudes as Magnitudes,
    Polynomial as Polynomial,
    greatest as greatest,
)
from cute_py.ir.analysis.uniformity import (
    Uniformity as Uniformity,
    threads_reaching as threads_reaching,
)
