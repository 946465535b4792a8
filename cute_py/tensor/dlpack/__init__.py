"""Zero-copy exchange of arrays with anything that speaks DLPack, or has an adapter."""

from cute_py.tensor.dlpack.abi import DEFAULT_STREAM as DEFAULT_STREAM
from cute_py.tensor.dlpack.exporting import (
    ExportError as ExportError,
    GpuDevice as GpuDevice,
    dlpack_device as dlpack_device,
    export as export,
)
from cute_py.tensor.dlpack.importing import (
    Lease as Lease,
    describe as describe,
    is_array as is_array,
)
