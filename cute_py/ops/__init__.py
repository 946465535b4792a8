"""Ready kernels, written with the public names and the parts of `pipeline`."""

# mypy: implicit-reexport
from cute_py.errors import note_kernel_package
from cute_py.ops import gemm
from cute_py.ops.convolution.dispatch import conv2d, conv3d
from cute_py.ops.copies.relayout import relayout
from cute_py.ops.copies.transpose import transpose
from cute_py.ops.flash_attention.dispatch import attention
from cute_py.ops.gemm.configured import CtaTile, Gemm, auto_tile
from cute_py.ops.gemm.dispatch import matmul
from cute_py.ops.gemm.markers import ColumnReduction, Pair, Pairwise, RowReduction
from cute_py.ops.normalization.dispatch import (
    layer_norm,
    refuse_normalized_shape,
    rms_norm,
    softmax,
)
from cute_py.ops.normalization.gradients import norm_gradient, softmax_gradient
from cute_py.ops.pointwise import elementwise, gelu
from cute_py.ops.sparse.tensor import SparseTensor, spmm
from cute_py.pickles import pickle_by_name

note_kernel_package(__file__)

pickle_by_name(CtaTile, Gemm)

__all__ = [
    "attention",
    "conv2d",
    "conv3d",
    "elementwise",
    "gelu",
    "gemm",
    "layer_norm",
    "matmul",
    "relayout",
    "rms_norm",
    "softmax",
    "spmm",
    "transpose",
]

for _name in set(__all__) - {"gemm"}:
    globals()[_name].__module__ = __name__  # which pickles store
