"""Atoms that users define, from PTX text and thread-value layouts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cute_py.atoms.copy.atom import CopyAtom
from cute_py.atoms.custom.user_ptx import UserModel, UserPtx
from cute_py.atoms.instruction import Effects, Instruction
from cute_py.atoms.mma.atom import MmaAtom, RegisterMmaAtom
from cute_py.errors import LayoutError
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE, Requirement, Space
from cute_py.layout import Layout, complement, cosize, is_static, make_layout, rank, size
from cute_py.tensor import DTypeLike, as_dtype, is_bijective

_SPACES = (Space.GLOBAL, Space.SHARED, Space.REGISTER)
_MAX_VALUES = 1024  # more than a thread's registers hold


@dataclass(frozen=True, repr=False)
class CustomMmaAtom(RegisterMmaAtom):
    """Unlike a built-in atom's, its instruction is compared, since its name does not fix it."""

    instruction: Instruction


def custom_mma(
    ptx: str,
    *,
    shape_mnk: tuple[int, int, int],
    dtypes: tuple[DTypeLike, DTypeLike, DTypeLike],
    layout_a: Layout | str,
    layout_b: Layout | str,
    layout_c: Layout | str,
    thr_id: Layout | str | None = None,
    arch: str = "sm_75",
    model: Callable[..., object] | None = None,
    name: str | None = None,
    effects: Effects | None = None,
) -> MmaAtom:
    """Return an atom whose `ptx` adds the product of the registers `$a` and `$b` to `$d`.

    `dtypes` are those of A, B and C. Each layout maps (thread, value) to a column-major index into
    A (M, K), B (N, K) or C (M, N), and `thr_id` maps those threads to lanes. The simulator calls
    `model(d, a, b)` for the new `d`; without one, it multiplies as the layouts say. Without
    `effects`, it may also touch any memory; `Effects()` says that it touches none.

    >>> custom_mma(
    ...     "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 $d, $a, $b, $d;",
    ...     shape_mnk=(8, 8, 4),
    ...     dtypes=("f64", "f64", "f64"),
    ...     layout_a="((4,8),1):((8,1),0)",
    ...     layout_b="((4,8),1):((8,1),0)",
    ...     layout_c="((4,8),2):((16,1),8)",
    ...     arch="sm_80",
    ... )
    MmaAtom(mma_8x8x4)
    """
    text = UserPtx(ptx, LayoutError)
    if not isinstance(shape_mnk, tuple | list) or len(shape_mnk) != 3:
        raise LayoutError(f"`shape_mnk` is (M, N, K), not {shape_mnk!r}")
    m, n, k = shape_mnk
    if not all(isinstance(extent, int) and extent > 0 for extent in shape_mnk):
        raise LayoutError(f"`shape_mnk` holds positive Python ints, unlike {shape_mnk}")
    if not isinstance(dtypes, tuple | list) or len(dtypes) != 3:
        raise LayoutError(f"`dtypes` are those of A, B and C, not {dtypes!r}")
    type_a, type_b, type_c = map(as_dtype, dtypes)
    if (type_a.is_float or type_b.is_float) and not type_c.is_float:
        raise LayoutError(f"products of {type_a} and {type_b} cannot add into {type_c}")
    a = _thread_value("layout_a", layout_a, m * k)
    b = _thread_value("layout_b", layout_b, n * k)
    c = _thread_value("layout_c", layout_c, m * n, once=True)
    threads, lanes = _threads(thr_id, layout_a=a, layout_b=b, layout_c=c)
    lists = {"d": (type_c, size(c, 1)), "a": (type_a, size(a, 1)), "b": (type_b, size(b, 1))}
    text.check_names(lists)
    text.check_lists(lists)
    effects = _effects(text, effects, threads, {})
    user = text.with_model(model, ("d", "a", "b"), ("d",), effects)
    options = {"shape": (m, n, k), "layouts": (a, b, c), "lanes": lanes}
    instruction = _instruction("custom_mma", text, user, arch, effects, **options)
    name = str(name or f"{text.mnemonic}_{m}x{n}x{k}")
    return CustomMmaAtom(name, (m, n, k), type_a, type_b, type_c, threads, a, b, c, instruction)


def custom_copy(
    ptx: str,
    *,
    dtype: DTypeLike,
    source: str,
    destination: str,
    layout_src: Layout | str,
    layout_dst: Layout | str | None = None,
    arch: str = "sm_75",
    model: Callable[..., object] | None = None,
    name: str | None = None,
    effects: Effects | None = None,
) -> CopyAtom:
    """Return an atom whose `ptx` copies `$src` to `$dst`.

    `source` and `destination` are "register" for a list of registers, or "global" or "shared" for
    the address of a thread's contiguous values. Each layout maps (thread, value) to an element of
    the atom. The simulator calls `model(src)` for the registers `dst`, or `model(src, dst)` to
    write memory; without one, it moves the elements as the layouts say. Without `effects`, it may
    also touch any other memory; `Effects()` says that it touches only its two ends.

    >>> custom_copy(
    ...     "ld.global.nc.v4.f32 $dst, [$src];",
    ...     dtype="f32",
    ...     source="global",
    ...     destination="register",
    ...     layout_src="(1,4):(0,1)",
    ... ).values
    4
    """
    text = UserPtx(ptx, LayoutError)
    dtype = as_dtype(dtype)
    for space in (source, destination):
        if space not in _SPACES:
            raise LayoutError(f"a copy's ends are among {_SPACES}, unlike {space!r}")
    spaces = Space(source), Space(destination)
    src = _thread_value("layout_src", layout_src)
    dst = _thread_value("layout_dst", src if layout_dst is None else layout_dst, cosize(src))
    threads, lanes = _threads(None, layout_src=src, layout_dst=dst)
    loads = destination == Space.REGISTER
    owned = _thread_value("layout_dst" if loads else "layout_src", dst if loads else src, once=True)
    ends = {"src": (spaces[0], size(src, 1)), "dst": (spaces[1], size(dst, 1))}
    for operand, (space, count) in ends.items():
        if space.is_memory and VECTOR_BYTES % dtype.bytes_of(count):
            raise LayoutError(
                f"a thread moves 1, 2, 4, 8 or 16 bytes of memory, but `layout_{operand}` gives "
                f"it {count} elements of {dtype}"
            )
    text.check_names(ends)
    text.check_lists({x: (dtype, n) for x, (space, n) in ends.items() if space == Space.REGISTER})
    addresses = {x: space for x, (space, _) in ends.items() if space.is_memory}
    effects = _effects(text, effects, threads, addresses)
    inputs, outputs = (("src",), ("dst",)) if loads else (("src", "dst"), ())
    user = text.with_model(model, inputs, outputs, effects)
    options = {"layouts": (src, dst), "lanes": lanes}
    instruction = _instruction("custom_copy", text, user, arch, effects, **options)
    name = str(name or text.mnemonic)
    return CopyAtom(name, dtype, threads, src, dst, owned, spaces, instruction)


def _effects(
    text: UserPtx, given: Effects | None, threads: Layout, addresses: dict[str, Space]
) -> Effects:
    """Return the stated effects, with those that follow from the atom's threads and its ends."""
    effects = text.stated_effects(given)
    text.check_effects(effects, addresses)
    reads = {x: space for x, space in addresses.items() if x == "src"} | dict(effects.reads)
    writes = {x: space for x, space in addresses.items() if x == "dst"} | dict(effects.writes)
    effects = replace(effects, reads=reads, writes=writes)
    if size(threads) > 1:
        effects = replace(effects, convergent=effects.convergent or "warp", uniform=False)
    return effects


def _instruction(
    family: str, text: UserPtx, user: UserModel, arch: str, effects: Effects, **options: object
) -> Instruction:
    return Instruction(
        family,
        text.text,
        {"user": user, **options},
        outputs=tuple(name for name in user.results if name not in user.inputs),
        updates=tuple(name for name in user.results if name in user.inputs),
        requires=Requirement.at_least(arch),
        variant=text.mnemonic,
        effects=effects,
    )


def _layout(name: str, given: Layout | str) -> Layout:
    layout = Layout.parse(given) if isinstance(given, str) else given
    if not isinstance(layout, Layout) or not is_static(layout):
        raise LayoutError(f"`{name}` is a static Layout or its text, not {given!r}")
    return layout


def _thread_value(
    name: str, given: Layout | str, elements: int | None = None, once: bool = False
) -> Layout:
    """Return a layout (thread, value) that reaches all `elements`, and nothing else."""
    layout = _layout(name, given)
    if rank(layout) != 2 or not 0 < size(layout) <= WARP_SIZE * _MAX_VALUES:
        raise LayoutError(f"`{name}` has the modes (thread, value) of one warp, unlike {layout}")
    elements = elements or cosize(layout)
    reached = np.unique(layout(np.arange(size(layout))))
    if (len(reached), reached[0], reached[-1]) != (elements, 0, elements - 1):
        raise LayoutError(
            f"`{name}` must reach each of the elements 0 to {elements - 1}, but {layout} reaches "
            f"{len(reached)} from {reached[0]} to {reached[-1]}"
        )
    if once and size(layout) != elements:
        raise LayoutError(f"`{name}` must give each element one owner, unlike {layout}")
    return layout


def _threads(thr_id: Layout | str | None, **layouts: Layout) -> tuple[Layout, Layout]:
    """Return thread -> lane, and (thread, atom) -> lane for the atoms that fill a warp."""
    counts = {name: size(layout, 0) for name, layout in layouts.items()}
    threads = Layout(max(counts.values())) if thr_id is None else _layout("thr_id", thr_id)
    if set(counts.values()) != {size(threads)}:
        counts |= {} if thr_id is None else {"thr_id": size(threads)}
        raise LayoutError(f"the layouts disagree on the number of threads: {counts}")
    lanes = make_layout(threads, complement(threads, WARP_SIZE))
    if size(lanes) != WARP_SIZE or not is_bijective(lanes):
        raise LayoutError(
            f"atoms with the threads {threads} do not fill a warp of {WARP_SIZE} lanes",
            "For an instruction of several warps, use cute.inline_ptx.",
        )
    return threads, lanes
