"""Element types and tensors."""

# mypy: implicit-reexport
from cute_py.arithmetic import Arithmetic, Bool, DynamicNumber, Scalar, ScalarLike
from cute_py.tensor.bounds import REACH_HINT, Bound, in_bounds_at
from cute_py.tensor.dtypes import (
    ALL_DTYPES,
    DType,
    DTypeLike,
    as_dtype,
    bfloat16,
    bool_,
    convert,
    float8_e4m3,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    promote,
    tfloat32,
    traced_cast,
    uint8,
    uint16,
    uint32,
    uint64,
)
from cute_py.tensor.engine import DeclaredEngine, Engine
from cute_py.tensor.host import (
    ArrayEngine,
    as_strided,
    canonical_strides,
    from_strided,
    to_dlpack,
    with_layout,
)
from cute_py.tensor.identity import CoordinateEngine, make_identity_tensor
from cute_py.tensor.indexing import Subscript, check_index, min_or_max
from cute_py.tensor.operations import (
    COMMUTATIVE,
    accumulator_types,
    as_operation,
    common_shape,
    identity_element,
    reduction_groups,
    source_index,
    tree_reduce,
)
from cute_py.tensor.storage import CPU, ArrayLike, Device, Strided, span
from cute_py.tensor.tensor import (
    Tensor,
    TensorOrScalar,
    check_same_dtype,
    indices_of,
    plain_layout,
    require_tensor,
    subscript,
    view,
)
from cute_py.tensor.views import (
    guarded_by_thread,
    is_bijective,
    keep_modes,
    local_partition,
    local_tile,
    recast,
    thread_coord,
)
