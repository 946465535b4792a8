"""Loads that are only wanted in shared memory go straight there, past the registers."""

from __future__ import annotations

from cute_py import ir
from cute_py.ir.passes import Body, expand
from cute_py.tile.ir import statements as tiles
from cute_py.tile.passes.products import is_stageable
from cute_py.tile.program import Program


def load_into_shared(program: Program) -> None:
    """Fuse each `to_shared` with the load before it, which pipelining then makes asynchronous."""
    definitions = tiles.definitions(program.body)
    users = tiles.users(program.body)

    def rule(copy: ir.Statement) -> Body:
        if not isinstance(copy, tiles.ToShared) or copy.source.shared:
            return [copy]
        load, shared = definitions[copy.source], copy.result.shared
        assert shared
        if not (isinstance(load, tiles.Load) and is_stageable(load)) or shared.is_pinned:
            return [copy]
        if len(users[copy.source]) > 1 or shared.axis != load.access.axis:
            return [copy]
        load.result = copy.result
        return []

    program.body = expand(program.body, rule)
