"""Zero-copy exchange of arrays with NumPy, torch and anything else that speaks DLPack."""

from cute_py.tensor.dlpack.abi import DEFAULT_STREAM as DEFAULT_STREAM
from cute_py.tensor.dlpack.exporting import (
    ExportError,
    dlpack_device,
    export,
    handshakes as handshakes,
    transfers as transfers,
)
from cute_py.tensor.dlpack.importing import Lease, describe, is_array
from cute_py.tensor.dlpack.libraries import belongs_to, cuda_device as cuda_device
from cute_py.tensor.dlpack.torch_history import (
    base_of as base_of,
    check_untracked as check_untracked,
    has_tangent as has_tangent,
    needs_gradient as needs_gradient,
    origin_of as origin_of,
    set_origin as set_origin,
    version_counter as version_counter,
)
from cute_py.tensor.dlpack.torch_tensors import (
    refuse_proxy as refuse_proxy,
    refuse_tracer as refuse_tracer,
    special_key as special_key,
    tracer as tracer,
)

__all__ = ["ExportError", "Lease", "belongs_to", "describe", "dlpack_device", "export", "is_array"]
