"""How the operands of each operator may be split over one axis of a mesh, for DTensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from cute_py.torch import products, rows  # noqa: F401  (they define the operators)

Rule = tuple[list[Any], list[Any]]
"""The placements of the results, and those of the arguments."""


def _matmul_rules(a: Any, b: Any) -> list[Rule]:
    whole, batches = Replicate(), max(a.ndim, b.ndim, 2) - 2
    rules = [
        ([whole], [whole, whole]),
        ([Partial()], [Shard(a.ndim - 1), Shard(max(b.ndim - 2, 0))]),
    ]
    if a.ndim > 1:
        rules.append(([Shard(batches)], [Shard(a.ndim - 2), whole]))
    if b.ndim > 1:
        rules.append(([Shard(batches + (a.ndim > 1))], [whole, Shard(b.ndim - 1)]))
    for mode in range(batches):
        own = [(x, mode - batches + x.ndim - 2) for x in (a, b)]
        split = [Shard(i) if i >= 0 and x.shape[i] != 1 else whole for x, i in own]
        if split != [whole, whole]:
            rules.append(([Shard(mode)], split))
    return rules


def _linear_rules(x: Any, weight: Any, bias: Any) -> list[Rule]:
    whole, last = Replicate(), x.ndim - 1
    rules = [
        (whole, whole, whole, whole),
        (Shard(last), whole, Shard(0), Shard(0)),
        (Partial(), Shard(last), Shard(1), Partial()),  # The ranks' biases add up to one.
        *[(Shard(mode), Shard(mode), whole, whole) for mode in range(last)],
    ]
    return [([out], [*operands, None if bias is None else term]) for out, *operands, term in rules]


def _whole_rows(x: Any, dim: int = -1) -> list[Any]:
    """Return the placements of `x` that leave each row along `dim` on one rank."""
    return [Replicate(), *(Shard(mode) for mode in range(x.ndim) if mode != dim % x.ndim)]


def _replicated(*arguments: Any) -> list[Any]:
    return [Replicate() if hasattr(x, "placements") else None for x in arguments]


def _softmax_rules(x: Any, dim: int) -> list[Rule]:
    return [([split], [split, None]) for split in _whole_rows(x, dim)]


def _softmax_gradient_rules(y: Any, gradient: Any, dim: int) -> list[Rule]:
    return [([split], [split, split, None]) for split in _whole_rows(y, dim)]


def _norm_rules(x: Any, *others: Any) -> list[Rule]:
    return [([split], [split, *_replicated(*others)]) for split in _whole_rows(x)]


def _norm_gradient_rules(x: Any, gradient: Any, *others: Any) -> list[Rule]:
    # The gradients of the weight and the bias are sums over the rows.
    return [
        ([split, Partial() if split.is_shard() else split], [split, split, *_replicated(*others)])
        for split in _whole_rows(x)
    ]


_RULES: dict[str, Callable[..., list[Rule]]] = {
    "matmul": _matmul_rules,
    "linear": _linear_rules,
    "softmax": _softmax_rules,
    "layer_norm": _norm_rules,
    "rms_norm": _norm_rules,
    "_softmax_gradient": _softmax_gradient_rules,
    "_norm_gradient": _norm_gradient_rules,
}
for _name, _rules in _RULES.items():
    _overload = getattr(torch.ops.cute_py, _name).default
    register_sharding(_overload)(_rules)
    # DTensor caches a call by its tensors and ints, and may then reuse its `eps`. Key it by all.
    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[_overload].static_argnum = 0
