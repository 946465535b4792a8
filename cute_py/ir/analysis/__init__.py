"""Questions about a recorded kernel, which change nothing in it."""

# mypy: implicit-reexport
from cute_py.ir.analysis.dataflow import ForwardAnalysis
from cute_py.ir.analysis.definite_assignment import check_written
from cute_py.ir.analysis.magnitudes import Magnitudes, Polynomial, greatest
from cute_py.ir.analysis.uniformity import Uniformity, threads_reaching
