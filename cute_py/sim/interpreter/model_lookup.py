"""Picks the model of an instruction, and owns up to code that the checks cannot see into."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute_py.ir import Call, Fragment
from cute_py.sim.machine.execution import MODELS, Execution
from cute_py.sim.machine.registers import garbage
from cute_py.sim.summary import UNKNOWN_LINE, LaunchSummary


def model_of(statement: Call, summary: LaunchSummary) -> Callable[..., Any]:
    """Return what runs an instruction. If that hides something, running it tells `summary`."""
    instruction = statement.instruction
    model, user = MODELS.get(instruction.family), instruction.options.get("user")
    if model is None or (user and user.function is None and not user.has_layouts):
        name = user.name if user else instruction.family
        skips = summary.options.unmodelled == "skip"
        reason = f"`{name}` has no model" + ", and was skipped" * skips
        model = _skipping(statement) if skips else _refusing(name, user is not None)
    elif user and user.function is None:
        reason = f"`{user.name}` has no model, so its layouts were taken on trust"
    elif user and user.synchronises:
        reason = f"the model of `{user.name}` cannot show how it orders memory accesses"
    else:
        return model
    note, chosen = (statement.line or UNKNOWN_LINE, reason), model

    def noted(call: Execution, **options: Any) -> None:
        summary.not_checked[note] = None
        chosen(call, **options)

    return noted


def _refusing(name: str, is_users: bool) -> Callable[..., None]:
    problem = f"the simulator has no model of the instruction `{name}`"
    advice = 'To go on without it, use `with cute.simulation(unmodelled="skip"):`.'
    if is_users:
        problem = f"the simulator cannot run or check `{name}`, which has no model"
        advice = f"Pass `model=`, a Python function of its operands. {advice}"

    def refuse(call: Execution, **options: Any) -> None:
        raise call.error(problem, advice)

    return refuse


def _skipping(statement: Call) -> Callable[..., None]:
    """Return a model that leaves memory alone, and makes its results conspicuous."""
    instruction = statement.instruction

    def skip(call: Execution, **options: Any) -> None:
        for name in (*instruction.outputs, *instruction.updates):
            operand = statement.operands[name]
            if isinstance(operand, Fragment):
                call.fragment(name).write(garbage(operand.registers.dtype))
        for result in statement.results():
            call.warp.values[result] = garbage(result.dtype)

    return skip
