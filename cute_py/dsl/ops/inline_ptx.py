"""`inline_ptx`: any instruction, written as PTX with named operands."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

from cute_py.atoms import BEFORE, PURE, Effects, Instruction, UserPtx
from cute_py.dsl.memory import elements, registers, vectorize
from cute_py.dsl.memory.global_shared import MemoryEngine, address_at
from cute_py.dsl.memory.registers import Predicate, RegisterEngine
from cute_py.dsl.sync.mbarrier import Mbarrier
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, is_scalar, typed
from cute_py.dsl.variables import Var
from cute_py.errors import TraceError
from cute_py.hardware import Requirement
from cute_py.ir import Address, Expr, Operand, Symbol, build
from cute_py.layout import Int, size
from cute_py.tensor import (
    DeclaredEngine,
    DType,
    ScalarLike,
    Subscript,
    Tensor,
    bool_,
    int64,
    subscript,
    uint64,
)

_Address = Tensor | tuple[Tensor, Subscript] | Mbarrier
PtxOperand = ScalarLike | Var | DType | _Address


def inline_ptx(
    ptx: str,
    /,
    *,
    updates: str | Iterable[str] = (),
    pred: Predicate = None,
    arch: str = "sm_75",
    pure: bool = False,
    effects: Effects | None = None,
    elementwise: bool = False,
    model: Callable[..., object] | None = None,
    **operands: PtxOperand,
) -> Any:
    """Execute `ptx`, in which `$name` stands for the operand `name`, and return its results.

    An operand is a number, a `Var`, a register tensor (a braced list), or an address: a tensor in
    memory, a pair (tensor, coordinate) or an mbarrier. A dtype or a declared `Tensor` asks for a
    result. `updates` names the operands whose registers or memory change.

    It runs where `pred` holds; elsewhere results are zero. It needs `arch` or later. If `pure`, it
    only computes its results from this thread's numbers. Otherwise it may touch any memory, unless
    it states its `effects`. If `elementwise`, it runs once for each element of its tensors. A
    pure one does so for tiles. The simulator runs `model` in its place.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def flip(x):
    ...     x[0] = cute.inline_ptx("not.b32 $d, $a;", d=cute.int32, a=x[0], model=lambda a: ~a)
    >>> flip.launch(x := np.int32([5]), grid=1, block=1)
    >>> x.tolist()
    [-6]
    """
    kernel_trace("cute.inline_ptx")
    for operand in (pred, *operands.values()):
        if mapped := getattr(type(operand), "__mapped__", None):  # a tile
            if not pure:
                raise TraceError(
                    "an instruction on tiles must be pure, since several threads may hold an "
                    "element",
                    "Pass `pure=True`, or work on the tile's `.tensor`.",
                )
            once = functools.partial(
                inline_ptx, ptx, updates=updates, arch=arch, pure=True, effects=effects, model=model
            )
            by_position = functools.partial(_by_position, once, ["pred", *operands])
            return mapped(operand, by_position, pred, *operands.values())
    text = UserPtx(ptx, TraceError)
    for name in inline_ptx.__kwdefaults__ or ():
        if re.search(rf"\${name}\b", text.text):
            raise TraceError(f"`{name}` is an option of inline_ptx", "Rename that operand.")
    text.check_names(operands)
    updated = list(updates) if isinstance(updates, tuple | list | set) else [updates]
    _check_roles(operands, updated, pure)
    if pure and effects is not None:
        raise TraceError("a pure instruction has no `effects`", "Leave out one of the two.")
    effects = text.stated_effects(PURE if pure else effects)
    updated += [name for name in effects.writes if _is_address(operands.get(name))]
    like = _common_tensor(operands, pred) if elementwise else None
    if isinstance(pred, Tensor) and like is None:
        raise TraceError("`pred` is one bool, unless the instruction is `elementwise`")
    results: dict[str, Tensor | Value] = {}
    for name, operand in operands.items():
        if isinstance(operand, DType) and like is not None:
            results[name] = registers.make_fragment_like(like, operand)
        elif _has_engine(operand, DeclaredEngine):
            results[name] = registers.zeros_like(operand)
        elif _has_engine(operand, RegisterEngine):
            elements.check_indices(operand)
    with elements.for_each(1 if like is None else size(like)) as index:
        enabled = registers.enabled(pred, index)
        call = _PtxCall(text, updated, results, like is not None, index, enabled, guard=enabled)
        for name, operand in operands.items():
            call.bind(name, operand)
        call.record(model, arch, effects)
    ordered = tuple(results[name] for name in operands if name in results)
    return ordered[0] if len(ordered) == 1 else ordered or None


def _by_position(function: Callable[..., object], names: Sequence[str], *values: object) -> object:
    return function(**dict(zip(names, values, strict=True)))


def _has_engine(operand: object, kind: type) -> TypeGuard[Tensor]:
    return isinstance(operand, Tensor) and isinstance(operand.engine, kind)


def _is_address(operand: object) -> TypeGuard[_Address]:
    tensor = operand[0] if isinstance(operand, tuple) and len(operand) == 2 else operand
    return isinstance(operand, Mbarrier) or _has_engine(tensor, MemoryEngine)


def _check_roles(operands: dict[str, PtxOperand], updated: Sequence[object], pure: bool) -> None:
    for name in updated:
        if not isinstance(name, str) or name not in operands:
            raise TraceError(
                f"`updates` holds {name!r}, which is not the name of an operand",
                f"The operands are {', '.join(map(repr, operands)) or 'none'}.",
            )
    has_results = bool(updated)
    for name, operand in operands.items():
        is_result = isinstance(operand, DType) or _has_engine(operand, DeclaredEngine)
        is_mutable = isinstance(operand, Var) or _has_engine(operand, RegisterEngine)
        has_results |= is_result
        if not (is_result or is_mutable or is_scalar(operand) or _is_address(operand)):
            raise TraceError(
                f"the operand `{name}` cannot be {operand!r}",
                "Pass a number, a Var, a tensor, a pair (tensor in memory, coordinate) or an "
                "mbarrier; for a result, a dtype such as cute.int32.",
            )
        if name in updated and not (is_mutable or _is_address(operand)):
            raise TraceError(
                f"`{name}` is among `updates`, but it is not a Var, a tensor or an address",
                "Numbers never change. Pass `cute.Var(value)`, or a dtype to get a new result.",
            )
        if pure and _is_address(operand):
            raise TraceError(f"a pure instruction uses no memory, but `{name}` is an address")
    if pure and not has_results:
        raise TraceError("a pure instruction without results does nothing", "Leave out `pure`.")


def _common_tensor(operands: dict[str, PtxOperand], pred: Predicate) -> Tensor | None:
    """Return a tensor with the shape that an elementwise instruction runs over, if there is one."""
    tensors = [x for x in (*operands.values(), pred) if isinstance(x, Tensor)]
    if any(_has_engine(x, DeclaredEngine) for x in tensors):
        raise TraceError("the results of an elementwise instruction are given by their dtypes")
    if tensors:
        elements.check_same_shape(*tensors)
    return tensors[0] if tensors else None


@dataclass
class _PtxCall:
    """The operands of one instruction, on their way into the IR and back."""

    text: UserPtx
    updated: Collection[object]
    results: dict[str, Tensor | Value]
    is_elementwise: bool
    index: Int
    pred: Expr
    guard: Expr
    """Where `pred` holds, and no address is in an overhang."""
    operands: dict[str, Operand] = field(default_factory=dict)
    lists: dict[str, tuple[DType, int]] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    """The registers that the instruction sets, in the order in which a model returns them."""
    mbarriers: list[str] = field(default_factory=list)
    constants: dict[str, int] = field(default_factory=dict)
    write_backs: list[Callable[[], None]] = field(default_factory=list)

    def bind(self, name: str, operand: PtxOperand) -> None:
        """Add one operand."""
        result = self.results.get(name)
        if isinstance(operand, DType):
            symbol = self._output(name, operand)
            if isinstance(result, Tensor):
                self.write_backs.append(lambda: registers.set_element(result, self.index, symbol))
            else:
                self.results[name] = typed(symbol)
        elif isinstance(result, Tensor):
            self._list(name, result, write=True)
        else:
            self.inputs.append(name)
            self._input(name, operand, name in self.updated)

    def _input(self, name: str, operand: ScalarLike | Var | _Address, write: bool) -> None:
        if isinstance(operand, Mbarrier):
            self.mbarriers.append(name)
            self.operands[name] = operand.address()
        elif isinstance(operand, tuple):
            self._address(name, subscript(*operand)[0], write, is_whole=True)
        elif _has_engine(operand, MemoryEngine):
            self._address(name, operand, write, is_whole=not self.is_elementwise)
        elif isinstance(operand, Tensor) and not self.is_elementwise:
            self._list(name, operand, write)
        elif isinstance(operand, int) and not isinstance(operand, bool):
            if not int64.min <= operand <= uint64.max:
                raise TraceError(f"`{name}` is {operand}, which does not fit 64 bits")
            self.constants[name] = int(operand)
        else:
            scalar = operand.value if isinstance(operand, Var) else operand
            value = as_expr(registers.element(scalar, self.index))
            if write and isinstance(operand, Var | Tensor):
                self._update(name, operand, value)
            else:
                self.operands[name] = value

    def _output(self, name: str, dtype: DType) -> Symbol:
        symbol = self.operands[name] = Symbol(name, dtype)
        self.changed.append(name)
        return symbol

    def _update(self, name: str, target: Var | Tensor, before: Expr) -> None:
        """Values in the IR never change, so this is a result that starts as a copy of the old."""
        if isinstance(target, Var) and self.is_elementwise:
            raise TraceError(f"an elementwise instruction updates tensors, but `{name}` is a Var")
        symbol = self._output(name, before.dtype)
        self.operands[f"{name}{BEFORE}"] = before
        kind = "pred" if before.dtype is bool_ else f"b{max(before.dtype.bits, 16)}"
        self.text.text = f"mov.{kind} ${name}, ${name}{BEFORE};\n{self.text.text}"

        def write_back() -> None:
            after = build("select", self.guard, symbol, before)
            if isinstance(target, Var):
                target.value = typed(after)
            else:
                registers.set_element(target, self.index, after)

        self.write_backs.append(write_back)

    def _list(self, name: str, tensor: Tensor, write: bool) -> None:
        count = elements.element_count(tensor)
        self.lists[name] = tensor.dtype, count
        self.text.list_length(name, tensor.dtype, count)
        held = registers.packed(tensor, count)
        self.operands[name] = registers.fragment(held, 0, count, write)
        if write:
            self.changed.append(name)
        if write and held is not tensor:
            self.write_backs.append(lambda: tensor.store(held))

    def _address(self, name: str, tensor: Tensor, write: bool, *, is_whole: bool) -> None:
        if tensor.bounds and is_whole:
            count = elements.element_count(tensor)
            if not all(vectorize.is_uniform(bound, count) for bound in tensor.bounds):
                raise TraceError(
                    f"`{name}` may be partly in the overhang of its tensor, and how much of it the "
                    "instruction touches is not known",
                    "Pass (tensor, coordinate) for one element, or use `elementwise=True`.",
                )
        index = 0 if is_whole else self.index
        elements.check_indices(tensor, self.pred)
        self.guard = build("and", self.guard, elements.mask_at(tensor, index))
        self.operands[name] = address_at(tensor, index, write)

    def _checked(self, effects: Effects) -> Effects:
        """Return `effects`, which must account for each tensor in memory unless they are opaque."""
        inputs = {name: x for name, x in self.operands.items() if name in self.inputs}
        integers = [k for k, x in inputs.items() if isinstance(x, Expr) and x.dtype.is_integer]
        addresses = {name: x.space for name, x in inputs.items() if isinstance(x, Address)}
        written = {name: space for name, space in addresses.items() if name in self.updated}
        self.text.check_effects(effects, addresses, [*integers, *self.constants])
        if effects.opaque:
            reads = {**addresses, **effects.reads}
            return replace(effects, reads=reads, writes={**written, **effects.writes})
        for name, space in addresses.items():
            is_stated = name in effects.writes or (name in effects.reads and name not in written)
            if not is_stated and name not in self.mbarriers:
                role = "writes" if name in written else "reads"
                raise TraceError(
                    f"`{name}` is an address, but it is not among the `{role}` of {effects}",
                    f'State each access, as in `{role}={{"{name}": "{space}"}}`.',
                )
        return effects

    def record(self, model: Callable[..., object] | None, arch: str, effects: Effects) -> None:
        """Record the instruction, once all operands are bound."""
        text = self.text
        text.check_lists(self.lists)
        for name, value in self.constants.items():
            text.replace(name, str(value))
        effects = self._checked(effects)
        user = text.with_model(model, self.inputs, self.changed, effects)
        updates = tuple(name for name in self.changed if name in self.lists and name in self.inputs)
        instruction = Instruction(
            "inline_ptx",
            text.text,
            {"user": user._replace(constants=tuple(self.constants.items()), has_layouts=False)},
            outputs=tuple(name for name in self.changed if name not in updates),
            updates=updates,
            requires=Requirement.at_least(arch),
            variant=text.mnemonic,
            effects=effects,
            may_ignore_operands=True,
        )
        kernel_trace().call(instruction, self.guard, **self.operands)
        for write_back in self.write_backs:
            write_back()
