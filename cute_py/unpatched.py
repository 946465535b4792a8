"""Python's own `min` and `max`, which `torch.export` replaces while it runs a model.

The tracer knows these two by identity, and its tables are filled when it is first imported.
"""

import builtins
import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def real_builtins() -> Iterator[None]:
    """Put the real functions back for a while, if they are replaced."""
    replaced = {
        name: function
        for name, function in (("min", min), ("max", max))
        if "real_callable" in getattr(function, "keywords", ())
    }
    vars(builtins).update({name: _real(function) for name, function in replaced.items()})
    try:
        yield
    finally:
        vars(builtins).update(replaced)


def _real(function: object) -> object:
    inner = getattr(function, "keywords", {}).get("real_callable")
    return function if inner is None else _real(inner)
