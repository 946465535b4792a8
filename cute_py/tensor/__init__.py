"""Element types and tensors."""

import ml_dtypes
import numpy

from cute_py import versions
from cute_py.arithmetic import (
    Arithmetic as Arithmetic,
    Bool as Bool,
    DynamicNumber as DynamicNumber,
    Scalar as Scalar,
    ScalarLike as ScalarLike,
)
from cute_py.tensor.bounds import Bound as Bound, in_bounds_at as in_bounds_at
from cute_py.tensor.dtypes import (
    ALL_DTYPES as ALL_DTYPES,
    DType as DType,
    DTypeLike as DTypeLike,
    as_dtype as as_dtype,
    bfloat16 as bfloat16,
    bool_ as bool_,
    convert as convert,
    float8_e4m3 as float8_e4m3,
    float8_e5m2 as float8_e5m2,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    promote as promote,
    tfloat32 as tfloat32,
    traced_cast as traced_cast,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from cute_py.tensor.engine import DeclaredEngine as DeclaredEngine, Engine as Engine
from cute_py.tensor.host import (
    ArrayEngine as ArrayEngine,
    CoordinateEngine as CoordinateEngine,
    as_strided as as_strided,
    canonical_strides as canonical_strides,
    from_strided as from_strided,
    make_identity_tensor as make_identity_tensor,
    to_dlpack as to_dlpack,
    with_layout as with_layout,
)
from cute_py.tensor.indexing import Subscript as Subscript, check_index as check_index
from cute_py.tensor.operations import (
    COMMUTATIVE as COMMUTATIVE,
    accumulator_types as accumulator_types,
    as_operation as as_operation,
    common_shape as common_shape,
    identity_element as identity_element,
    reduction_groups as reduction_groups,
    source_index as source_index,
    tree_reduce as tree_reduce,
)
from cute_py.tensor.storage import (
    CPU as CPU,
    ArrayLike as ArrayLike,
    Device as Device,
    Strided as Strided,
    span as span,
)
from cute_py.tensor.tensor import (
    Tensor as Tensor,
    TensorOrScalar as TensorOrScalar,
    check_same_dtype as check_same_dtype,
    indices_of as indices_of,
    plain_layout as plain_layout,
    require_tensor as require_tensor,
    subscript as subscript,
    view as view,
)
from cute_py.tensor.views import (
    guarded_by_thread as guarded_by_thread,
    is_bijective as is_bijective,
    keep_modes as keep_modes,
    local_partition as local_partition,
    local_tile as local_tile,
    recast as recast,
    thread_coord as thread_coord,
)

versions.require(numpy)
versions.require(ml_dtypes)
