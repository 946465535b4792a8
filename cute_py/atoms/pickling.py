"""Shipped atoms are pickled as their names. Those of version 1 are made again from theirs."""

import contextlib
import copyreg
from typing import Any

from cute_py.atoms.copy import atom as copy
from cute_py.atoms.mma.atom import MmaAtom
from cute_py.atoms.names import by_name
from cute_py.errors import LayoutError
from cute_py.pickles import reduced


def pickle_atoms_by_name() -> None:
    """Register every class of atoms that is defined by now."""
    classes: list[type] = [MmaAtom, copy.CopyAtom]
    for kind in classes:
        copyreg.pickle(kind, _reduce)
        classes += kind.__subclasses__()


def _reduce(atom: MmaAtom | copy.CopyAtom) -> Any:
    if isinstance(atom, copy.CopyAtom) and atom.evict != "normal":  # CuTe's names lack the hint
        bits = atom.values * atom.dtype.bits
        if atom.instruction is None:
            return reduced("atoms.vector_copy", (atom.dtype, bits, atom.evict))
        return reduced("atoms.async_copy", (atom.dtype, bits, "ALWAYS" in atom.name, atom.evict))
    args = atom.name, getattr(atom, "dtype", None)
    with contextlib.suppress(LayoutError):
        if by_name(*args) == atom:
            return reduced("atoms.by_name", args)
    return atom.__reduce_ex__(2)  # a custom atom


def _migrate(self: object, state: dict[str, Any]) -> None:
    """Version 1 had one class for most atoms. Now an atom's class brings its lowering."""
    is_custom = "user" in getattr(state.get("instruction"), "options", ())
    atom = copy.CopyAtom(**state) if is_custom else by_name(state["name"], state.get("dtype"))
    vars(self).update(vars(atom))
    object.__setattr__(self, "__class__", type(atom))


# The classes that version 1 names.
CopyAtom = type("CopyAtom", (copy.CopyAtom,), {"__setstate__": _migrate})
RegisterMmaAtom = type("RegisterMmaAtom", (MmaAtom,), {"__setstate__": _migrate})
