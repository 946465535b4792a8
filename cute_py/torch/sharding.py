"""How the operands of each operator may be split over one axis of a mesh, for DTensor."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from cute_py.tensor.interop.torch import private

Rule = tuple[list[Placement], list[Placement | None]]
"""The placements of the results, and those of the arguments."""


class TensorSpec(Protocol):
    """What DTensor passes to a rule in place of a tensor."""

    ndim: int
    shape: tuple[int, ...]


def _matmul_rules(a: TensorSpec, b: TensorSpec) -> list[Rule]:
    replicated = Replicate()
    batches = max(a.ndim, b.ndim, 2) - 2
    rules = [
        ([replicated], [replicated, replicated]),
        ([Partial()], [Shard(a.ndim - 1), Shard(max(b.ndim - 2, 0))]),
    ]
    if a.ndim > 1:
        rules.append(([Shard(batches)], [Shard(a.ndim - 2), replicated]))
    if b.ndim > 1:
        rules.append(([Shard(batches + (a.ndim > 1))], [replicated, Shard(b.ndim - 1)]))
    for mode in range(batches):
        own = [(x, mode - batches + x.ndim - 2) for x in (a, b)]
        split = [Shard(i) if i >= 0 and x.shape[i] != 1 else replicated for x, i in own]
        if split != [replicated, replicated]:
            rules.append(([Shard(mode)], split))
    return rules


def _linear_rules(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> list[Rule]:
    replicated = Replicate()
    last = x.ndim - 1
    rules = [
        (replicated, replicated, replicated, replicated),
        (Shard(last), replicated, Shard(0), Shard(0)),
        (Partial(), Shard(last), Shard(1), Partial()),  # The ranks' biases add up to one.
        *[(Shard(mode), Shard(mode), replicated, replicated) for mode in range(last)],
    ]
    return [([out], [*operands, None if bias is None else term]) for out, *operands, term in rules]


def _whole_rows(x: TensorSpec, dim: int = -1) -> list[Placement]:
    """Return the placements of `x` that leave each row along `dim` on one rank."""
    return [Replicate(), *(Shard(mode) for mode in range(x.ndim) if mode != dim % x.ndim)]


def _replicated(*arguments: object) -> list[Placement | None]:
    return [Replicate() if hasattr(x, "placements") else None for x in arguments]


def _softmax_rules(x: TensorSpec, dim: int) -> list[Rule]:
    return [([split], [split, None]) for split in _whole_rows(x, dim)]


def _softmax_gradient_rules(y: TensorSpec, gradient: TensorSpec, dim: int) -> list[Rule]:
    return [([split], [split, split, None]) for split in _whole_rows(y, dim)]


def _norm_rules(x: TensorSpec, *others: object) -> list[Rule]:
    return [([split], [split, *_replicated(*others)]) for split in _whole_rows(x)]


def _norm_gradient_rules(x: TensorSpec, gradient: TensorSpec, *others: object) -> list[Rule]:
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
    private.key_sharding_by_all_arguments(_overload)
