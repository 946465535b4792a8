"""PyTorch operators, which autograd, autocast, `torch.compile` and DTensor understand.

`import cute_py` never imports this package, since it needs torch.
"""

# mypy: implicit-reexport
import torch as _torch

from cute_py import versions as _versions
from cute_py.unpatched import real_builtins as _real_builtins

_versions.require(_torch)

with _real_builtins():  # A model may be the first to import this, while it is being exported.
    from cute_py.torch.gemm import linear, matmul
    from cute_py.torch.normalization import layer_norm, rms_norm, softmax
    from cute_py.torch.operators import operator

    if _torch.distributed.is_available():
        from cute_py.torch import sharding

__all__ = ["layer_norm", "linear", "matmul", "operator", "rms_norm", "softmax"]
