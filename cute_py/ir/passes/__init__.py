"""The passes that turn what the tracer recorded into what the emitter and the simulator take."""

# mypy: implicit-reexport
from dataclasses import replace

from cute_py.ir.passes.back_edges import wait_before_back_edges
from cute_py.ir.passes.cloning import Cloner
from cute_py.ir.passes.cse import hoist_declarations, place_lets
from cute_py.ir.passes.dead_code import remove_dead_code, simplify_control_flow
from cute_py.ir.passes.dependent_launch import wait_for_previous
from cute_py.ir.passes.election import place_elections
from cute_py.ir.passes.empty_maps import guard_empty_stores, loaded_maps
from cute_py.ir.passes.operand_fences import place_operand_fences
from cute_py.ir.passes.rewriting import Body, expand, flatten, lower_asserts, map_bodies
from cute_py.ir.passes.scopes import fit_scopes
from cute_py.ir.passes.timeline import (
    TIMELINE_FORMATS,
    MarkSites,
    RegionPath,
    TimelineArguments,
    lower_marks,
)
from cute_py.ir.statements import Kernel


def lower(kernel: Kernel, *, checks: bool) -> Kernel:
    """Return `kernel` after dead code elimination and CSE, with operand fences, as a copy."""
    body = flatten(kernel.body if checks else lower_asserts(kernel), checks=checks)
    body = guard_empty_stores(body)
    # Twice, since an exit may only have skipped dead code, and its test then dies too.
    for _ in range(2):
        body = remove_dead_code(simplify_control_flow(body))
    body = body if checks else wait_before_back_edges(body)
    body = hoist_declarations(place_operand_fences(body))
    return replace(kernel, body=place_lets(body, kernel.names))
