"""The format of pickles, and the migration of older ones.

Version 2 stores a call of `cute_py.unpickle` with a public name, so modules are free to move.
Version 1 stored the modules that defined things, and `MOVED` says where their names are now.
"""

import copyreg
import importlib
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

VERSION = 2

MOVED = {
    "analysis": "analysis.numeric analysis.preimage",
    "atoms": "atoms.im2col atoms.tiled_copy atoms.tiled_mma atoms.user_ptx",
    "atoms.mma.wgmma": "atoms.wgmma",
    "atoms.pickling": "atoms.copy_atom atoms.mma_atom",
    "hardware": "atoms.arch",
    "layout": "layout.comparing layout.complements layout.compose layout.construct layout.divides "
    "layout.inverses layout.measure layout.modes layout.products layout.rearranging "
    "layout.recast layout.strided layout.thread_value",
    "ops": "ops.flash ops.flash.dispatch ops.gemm.block_shapes ops.movers ops.movers.activations "
    "ops.movers.copies ops.movers.elementwise ops.movers.relayout ops.rows ops.rows.dispatch "
    "ops.sparse.dispatch",
    "pipeline": "dsl.scheduler ops.gemm.tiles",
    "sim": "sim.profile",
    "torch": "torch.products torch.rows",
    "viz.render.scene": "viz.scene",
}
"""For a module of today, the modules of version 1 whose names it has."""

_NEW_HOMES = {f"cute_py.{old}": f"cute_py.{new}" for new in MOVED for old in MOVED[new].split()}

Reduced = tuple[Callable[..., object], tuple[object, ...]]


def unpickle(
    version: int,
    name: str,
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
) -> object:
    """Return `cute.<name>`, or its result for `args`. Pickles call this as they are opened.

    >>> print(unpickle(2, "Layout", ((4, 2), (1, 4))))
    (4,2):(1,4)
    """
    if version > VERSION:
        raise ValueError(
            f"this pickled {name} has version {version} of the format, but this cute_py reads up "
            f"to {VERSION}. Run `pip install -U cute-py`."
        )
    module, _, attribute = f"cute_py.{name}".rpartition(".")
    found = getattr(importlib.import_module(module), attribute)
    return found if args is None else found(*args, **kwargs or {})


unpickle.__module__ = "cute_py"


def reduced(name: str, args: Sequence[object] | None = None) -> Reduced:
    """Return the `__reduce__` value of `cute.<name>`, or of its result for `args`."""
    return unpickle, (VERSION, name, args)


def pickle_by_name(*classes: type, prefix: str = "") -> None:
    """Have instances of these very classes pickled as calls of `cute.<prefix><class>`.

    The arguments are a dataclass's `init` fields, or else those of the class's own `__reduce__`.
    """

    def reduce(value: object) -> Reduced:
        name = prefix + type(value).__name__
        if fields := getattr(value, "__dataclass_fields__", None):
            arguments = {x: getattr(value, x) for x in fields if fields[x].init}
            return unpickle, (VERSION, name, (), arguments)
        return reduced(name, value.__reduce__()[1])

    for kind in classes:
        copyreg.pickle(kind, reduce)


class MovedModules:
    """The import hook through which `pickle` finds the modules of version 1."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _NEW_HOMES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_NEW_HOMES[module.__name__])
        vars(module).update({x: value for x, value in vars(home).items() if x[0] != "_"})
