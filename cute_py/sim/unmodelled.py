"""Instructions without a full model: refused, skipped, or run and listed as not checked."""

from __future__ import annotations

import functools

from cute_py.ir import Call, Fragment
from cute_py.sim.machine.execution import MODELS, Execution, Model
from cute_py.sim.machine.registers import poison
from cute_py.sim.summary import UNKNOWN_LINE, LaunchSummary


def model_of(statement: Call, summary: LaunchSummary) -> Model:
    """Return what runs an instruction. If that hides something, running it tells `summary`."""
    instruction = statement.instruction
    user = instruction.options.get("user")
    model = MODELS.get(instruction.family)
    if model is None or (user and user.function is None and not user.has_layouts):
        name = user.name if user else instruction.family
        reason = f"`{name}` has no model"
        model = functools.partial(_refuse, name, user is not None)
        if summary.options.unmodelled == "skip":
            reason += ", and was skipped"
            model = functools.partial(_skip, statement)
    elif user and user.function is None:
        reason = f"`{user.name}` has no model, so its layouts were taken on trust"
    elif user and user.synchronises:
        reason = f"the model of `{user.name}` cannot show how it orders memory accesses"
    else:
        return model

    def noted(call: Execution, **options: object) -> None:
        summary.not_checked[statement.line or UNKNOWN_LINE, reason] = None
        model(call, **options)

    return noted


def _refuse(name: str, is_users: bool, call: Execution, /, **options: object) -> None:
    problem = f"the simulator has no model of the instruction `{name}`"
    advice = 'To go on without it, use `with cute.simulation(unmodelled="skip"):`.'
    if is_users:
        problem = f"the simulator cannot run or check `{name}`, which has no model"
        advice = f"Pass `model=`, a Python function of its operands. {advice}"
    raise call.error(problem, advice)


def _skip(statement: Call, call: Execution, /, **options: object) -> None:
    """Leave memory alone, and poison the results."""
    for name in (*statement.instruction.outputs, *statement.instruction.updates):
        operand = statement.operands[name]
        if isinstance(operand, Fragment):
            call.fragment(name).write(poison(operand.registers.dtype))
    for result in statement.results():
        call.warp.values[result] = poison(result.dtype)
