"""Users' atoms. Without a model, they do what their layouts claim, right or wrong."""

import functools

import numpy as np

from cute_py.atoms import UserModel
from cute_py.ir import Address
from cute_py.layout import Layout, cosize, size
from cute_py.sim.instructions.custom.user_ptx import run_model
from cute_py.sim.machine.execution import Execution, model


@model("custom_mma")
def multiply(
    call: Execution,
    user: UserModel,
    shape: tuple[int, int, int],
    layouts: tuple[Layout, Layout, Layout],
    lanes: Layout,
) -> None:
    """Add the product of the fragments `a` and `b` to `d`."""
    _require_threads(call, user, lanes)
    call.site.counts.mma += call.issued
    if user.function is not None:
        return run_model(call, user)
    m, n, k = shape
    d = call.fragment("d")
    wide = np.float64 if call.site.operands["d"].registers.dtype.is_float else np.int64
    a, b = (
        _assemble(call.fragment(name).read().swapaxes(1, 2).astype(wide), layout, lanes)
        for name, layout in zip("ab", layouts, strict=False)
    )
    product = b.reshape(-1, k, n).swapaxes(1, 2) @ a.reshape(-1, k, m)  # (N, M) is column-major C
    added = product.reshape(len(a), -1).take(_places(layouts[2], lanes), axis=1)
    d.write((d.read().astype(wide) + added.swapaxes(1, 2)).astype(d.storage.dtype))


@model("custom_copy")
def copy(call: Execution, user: UserModel, layouts: tuple[Layout, Layout], lanes: Layout) -> None:
    """Move each element from the thread that passes it in `src` to those that take it in `dst`."""
    _require_threads(call, user, lanes)
    if user.function is not None:
        return run_model(call, user)
    src, dst = layouts
    source = call.site.operands["src"]
    if isinstance(source, Address):
        owners = _owners(call, src, lanes)
        data = owners.expand(owners.access("src", source.dtype.bytes_of(size(src, 1))).read())
    else:
        data = call.get_bytes("src")
    elements = _assemble(data.view(f"u{data.shape[-1] // size(src, 1)}"), src, lanes)
    data = elements.take(_places(dst, lanes), axis=1).view(np.uint8)
    if isinstance(call.site.operands["dst"], Address):
        owners = _owners(call, dst, lanes)
        owners.access("dst", data.shape[-1]).write(owners.active(data, data.shape[-1]))
    else:
        call.set_bytes("dst", data)


def _require_threads(call: Execution, user: UserModel, lanes: Layout) -> None:
    if user.whole_warp or size(lanes, 0) > 1:
        call.require_whole_warp()


@functools.cache
def _places(layout: Layout, lanes: Layout) -> np.ndarray:
    """Map (lane, value) to an index into the elements of the warp's atoms, one after another."""
    threads, values = size(layout, 0), size(layout, 1)
    atom, thread = np.divmod(np.argsort(lanes(np.arange(size(lanes))))[:, None], threads)
    places: np.ndarray = atom * cosize(layout) + layout(thread + threads * np.arange(values))
    return places


@functools.cache
def _first_holders(layout: Layout, lanes: Layout) -> np.ndarray:
    """Map each element to the first flat (lane, value) that holds it."""
    return np.unique(_places(layout, lanes), return_index=True)[1]


def _assemble(values: np.ndarray, layout: Layout, lanes: Layout) -> np.ndarray:
    """Turn (iteration, lane, value) into (iteration, element)."""
    return values.reshape(len(values), -1).take(_first_holders(layout, lanes), axis=1)


def _owners(call: Execution, layout: Layout, lanes: Layout) -> Execution:
    """Leave out the lanes that repeat others in `layout`, whose addresses are ignored."""
    owns = np.isin(np.arange(size(lanes)), _first_holders(layout, lanes) // size(layout, 1))
    return call if owns.all() else call.only(call.mask & owns)
