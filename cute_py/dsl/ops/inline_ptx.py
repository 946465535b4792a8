"""`inline_ptx`: any instruction, written as PTX with named operands."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from cute_py.atoms import BEFORE, PURE, Effects, Instruction, UserPtx
from cute_py.dsl.memory import elements, registers, vectorize
from cute_py.dsl.memory.global_shared import MemoryEngine, address_at
from cute_py.dsl.memory.registers import RegisterEngine
from cute_py.dsl.sync.mbarrier import Mbarrier
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import as_expr, is_scalar, typed
from cute_py.dsl.variables import Var
from cute_py.errors import TraceError
from cute_py.hardware import Requirement, Space
from cute_py.ir import TRUE, Address, Expr, Operand, Symbol, build
from cute_py.layout import size
from cute_py.tensor import Declared, DType, Tensor, bool_, int64, subscript, uint64


def inline_ptx(
    ptx: str,
    /,
    *,
    updates: str | Iterable[str] = (),
    pred: Any = None,
    arch: str = "sm_75",
    pure: bool = False,
    effects: Effects | None = None,
    elementwise: bool = False,
    model: Callable[..., Any] | None = None,
    **operands: Any,
) -> Any:
    """Execute `ptx`, in which `$name` stands for the operand `name`, and return its results.

    An operand is a number, a `Var`, a register tensor (a braced list), or an address: a tensor in
    memory, a pair (tensor, coordinate) or an mbarrier. A dtype or a declared `Tensor` asks for a
    result. `updates` names the operands whose registers or memory change.

    It runs where `pred` holds; elsewhere results are zero. It needs `arch` or later. If `pure`, it
    only computes its results from this thread's numbers. Otherwise it may touch any memory, unless
    it states its `effects`. If `elementwise`, it runs once for each element of its tensors. The
    simulator runs `model` in its place.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def flip(x):
    ...     x[0] = cute.inline_ptx("not.b32 $d, $a;", d=cute.int32, a=x[0], model=lambda a: ~a)
    >>> flip.launch(x := np.int32([5]), grid=1, block=1)
    >>> x.tolist()
    [-6]
    """
    kernel_trace("cute.inline_ptx")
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
    call = _Call(text, like)
    for name, operand in operands.items():
        call.prepare(name, operand)
    with elements.for_each(1 if like is None else size(like)) as index:
        call.index, call.guard = index, registers.enabled(pred, index)
        call.pred = call.guard
        for name, operand in operands.items():
            call.bind(name, operand, name in updated)
        text.check_lists(call.lists)
        kernel_trace().call(call.instruction(model, arch, effects), call.guard, **call.operands)
        for finish in call.finishers:
            finish()
    results = tuple(call.results[name] for name in operands if name in call.results)
    return results[0] if len(results) == 1 else results or None


def _has_engine(operand: Any, kind: type) -> bool:
    return isinstance(operand, Tensor) and isinstance(operand.engine, kind)


def _is_element(operand: Any) -> bool:
    return (
        isinstance(operand, tuple) and len(operand) == 2 and _has_engine(operand[0], MemoryEngine)
    )


def _is_address(operand: Any) -> bool:
    return (
        isinstance(operand, Mbarrier) or _has_engine(operand, MemoryEngine) or _is_element(operand)
    )


def _check_roles(operands: dict[str, Any], updated: list[Any], pure: bool) -> None:
    for name in updated:
        if not isinstance(name, str) or name not in operands:
            raise TraceError(
                f"`updates` holds {name!r}, which is not the name of an operand",
                f"The operands are {', '.join(map(repr, operands)) or 'none'}.",
            )
    has_results = bool(updated)
    for name, operand in operands.items():
        is_result = isinstance(operand, DType) or _has_engine(operand, Declared)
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


def _common_tensor(operands: dict[str, Any], pred: Any) -> Tensor | None:
    """Return a tensor with the shape that an elementwise instruction runs over, if there is one."""
    tensors = [x for x in (*operands.values(), pred) if isinstance(x, Tensor)]
    if any(_has_engine(x, Declared) for x in tensors):
        raise TraceError("the results of an elementwise instruction are given by their dtypes")
    if tensors:
        elements.check_same_shape(*tensors)
    return tensors[0] if tensors else None


class _Call:
    """The operands of one instruction, on their way into the IR and back."""

    def __init__(self, text: UserPtx, like: Tensor | None) -> None:
        self.text, self.like = text, like
        self.index: Any = 0
        self.pred: Expr = TRUE
        self.guard: Expr = TRUE
        """Where `pred` holds, and no address is in an overhang."""
        self.operands: dict[str, Operand] = {}
        self.lists: dict[str, tuple[DType, int]] = {}
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.changed: list[str] = []
        """The registers that the instruction sets, in the order in which a model returns them."""
        self.addresses: dict[str, Space] = {}
        self.written: dict[str, Space] = {}
        """The addresses that are among `updates`."""
        self.mbarriers: list[str] = []
        self.constants: dict[str, int] = {}
        self.results: dict[str, Any] = {}
        self.finishers: list[Callable[[], None]] = []

    def prepare(self, name: str, operand: Any) -> None:
        """Do what must come before the loop over elements."""
        if isinstance(operand, DType) and self.like is not None:
            self.results[name] = registers.make_fragment_like(self.like, operand)
        elif _has_engine(operand, Declared):
            self.results[name] = registers.zeros_like(operand)
        elif _has_engine(operand, RegisterEngine):
            elements.check_indices(operand)

    def bind(self, name: str, operand: Any, updated: bool) -> None:
        """Add one operand."""
        if isinstance(operand, DType):
            return self._result(name, operand)
        if name in self.results:
            self.outputs.append(name)
            return self._list(name, self.results[name], write=True)
        self.inputs.append(name)
        if _is_address(operand):
            self._address(name, operand, updated)
        elif isinstance(operand, Tensor) and self.like is None:
            self._list(name, operand, updated)
        elif isinstance(operand, int) and not isinstance(operand, bool):
            if not int64.min <= operand <= uint64.max:
                raise TraceError(f"`{name}` is {operand}, which does not fit 64 bits")
            self.constants[name] = int(operand)
        else:
            is_var = isinstance(operand, Var)
            value = as_expr(operand.value if is_var else registers.element(operand, self.index))
            if updated:
                self._update(name, operand, value)
            else:
                self.operands[name] = value

    def _output(self, name: str, dtype: DType) -> Symbol:
        symbol = self.operands[name] = Symbol(name, dtype)
        self.outputs.append(name)
        self.changed.append(name)
        return symbol

    def _result(self, name: str, dtype: DType) -> None:
        symbol = self._output(name, dtype)
        if self.like is None:
            self.results[name] = typed(symbol)
        else:
            tensor = self.results[name]
            self.finishers.append(lambda: registers.set_element(tensor, self.index, symbol))

    def _update(self, name: str, target: Var | Tensor, before: Expr) -> None:
        """Values in the IR never change, so this is a result that starts as a copy of the old."""
        if isinstance(target, Var) and self.like is not None:
            raise TraceError(f"an elementwise instruction updates tensors, but `{name}` is a Var")
        symbol = self._output(name, before.dtype)
        self.operands[f"{name}{BEFORE}"] = before
        kind = "pred" if before.dtype is bool_ else f"b{max(before.dtype.bits, 16)}"
        self.text.text = f"mov.{kind} ${name}, ${name}{BEFORE};\n{self.text.text}"

        def finish() -> None:
            after = build("select", self.guard, symbol, before)
            if isinstance(target, Var):
                target.value = typed(after)
            else:
                registers.set_element(target, self.index, after)

        self.finishers.append(finish)

    def _list(self, name: str, tensor: Tensor, write: bool) -> None:
        count = elements.element_count(tensor)
        self.lists[name] = tensor.dtype, count
        self.text.list_length(name, tensor.dtype, count)
        held = registers.packed(tensor, count)
        self.operands[name] = registers.fragment(held, 0, count, write)
        if write:
            self.changed.append(name)
        if write and held is not tensor:
            self.finishers.append(lambda: tensor.store(held))

    def _address(self, name: str, operand: Any, write: bool) -> None:
        if isinstance(operand, Mbarrier):
            self.mbarriers.append(name)
            address = operand.address()
        else:
            address = self._tensor_address(name, operand, write)
        self.operands[name] = address
        self.addresses[name] = address.space
        if write:
            self.written[name] = address.space

    def _tensor_address(self, name: str, operand: Any, write: bool) -> Address:
        tensor, index = operand, self.index
        if isinstance(operand, tuple):
            tensor, index = subscript(*operand)[0], 0
        if tensor.bounds and (self.like is None or tensor is not operand):
            count = elements.element_count(tensor)
            if not all(vectorize.is_uniform(bound, count) for bound in tensor.bounds):
                raise TraceError(
                    f"`{name}` may be partly in the overhang of its tensor, and how much of it the "
                    "instruction touches is not known",
                    "Pass (tensor, coordinate) for one element, or use `elementwise=True`.",
                )
        elements.check_indices(tensor, self.pred)
        self.guard = build("and", self.guard, elements.mask_at(tensor, index))
        return address_at(tensor, index, write)

    def _checked(self, effects: Effects) -> Effects:
        """Return `effects`, which must account for each tensor in memory unless they are opaque."""
        integers = [
            name
            for name, x in self.operands.items()
            if isinstance(x, Expr) and x.dtype.is_integer and name in self.inputs
        ]
        self.text.check_effects(effects, self.addresses, [*integers, *self.constants])
        if effects.opaque:
            reads = {**self.addresses, **effects.reads}
            return replace(effects, reads=reads, writes={**self.written, **effects.writes})
        for name, space in self.addresses.items():
            if name in effects.writes or name in self.mbarriers:
                continue
            if name in self.written or name not in effects.reads:
                role = "writes" if name in self.written else "reads"
                raise TraceError(
                    f"`{name}` is an address, but it is not among the `{role}` of {effects}",
                    f'State each access, as in `{role}={{"{name}": "{space}"}}`.',
                )
        return effects

    def instruction(self, model: Any, arch: str, effects: Effects) -> Instruction:
        """Return the instruction, once all operands are bound."""
        text = self.text
        for name, value in self.constants.items():
            text.replace(name, str(value))
        effects = self._checked(effects)
        user = text.with_model(model, self.inputs, self.changed, effects)
        return Instruction(
            "inline_ptx",
            text.text,
            {"user": user._replace(constants=tuple(self.constants.items()), has_layouts=False)},
            outputs=tuple(self.outputs),
            updates=tuple(name for name in self.changed if name not in self.outputs),
            requires=Requirement.at_least(arch),
            variant=text.mnemonic,
            effects=effects,
            may_ignore_operands=True,
        )
