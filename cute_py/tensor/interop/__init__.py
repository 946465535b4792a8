"""One adapter for each array library. Generic code asks `adapter_of(array)`, and names none.

No library but NumPy is imported here: an adapter finds its own in `sys.modules`.
"""

from cute_py.tensor.interop.adapter import (
    ALLOCATION_ALIGNMENT as ALLOCATION_ALIGNMENT,
    Adapter as Adapter,
    InlineAccess as InlineAccess,
    Ints as Ints,
    RawBytes as RawBytes,
    check_pointer as check_pointer,
)
from cute_py.tensor.interop.libraries import (
    ADAPTERS as ADAPTERS,
    GENERIC as GENERIC,
    TORCH as TORCH,
    WITH_OWN_STREAM as WITH_OWN_STREAM,
    adapter_of as adapter_of,
    inline_access as inline_access,
    refuse_placeholder as refuse_placeholder,
)
from cute_py.tensor.interop.numpy import (
    check_plain_values as check_plain_values,
    empty_on_host as empty_on_host,
)
from cute_py.tensor.interop.torch.private import (
    breaks_graph as breaks_graph,
    skip_frames as skip_frames,
)

COMMON = TORCH  # until dsl/ and the keys take the new name
