"""How the parts check what the user gives them."""

import inspect
import operator
from collections.abc import Callable, Sequence

import cute_py as cute

Matrices = cute.Tensor | cute.Im2col
Accumulators = cute.Tensor | Sequence[cute.Tensor]


def whole_number(value: object, name: str, least: int = 1) -> int:
    """Return an integer of any kind as a Python int, and refuse one below `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise cute.LayoutError(f"`{name}` is a whole number, not {value!r}")
    if cute.in_kernel() and not cute.is_static(value):
        raise cute.TraceError(
            f"`{name}` must be known while tracing, but it is a run-time number",
            "Check the order of the arguments, or annotate the parameter with cute.Constexpr.",
        )
    number = operator.index(value)
    if number < least:
        raise cute.LayoutError(f"`{name}` is at least {least}, not {number}")
    return number


def checked_cluster(cluster: object) -> int | tuple[int, ...]:
    """Return the blocks of a cluster as a Python int, or as a tuple of up to three."""
    if not isinstance(cluster, tuple | list):
        return whole_number(cluster, "cluster")
    if not 1 <= len(cluster) <= 3:
        raise cute.LayoutError(f"`cluster` counts blocks along M, N and K, unlike {cluster!r}")
    return tuple(whole_number(count, "cluster") for count in cluster)


def three_counts(counts: int | Sequence[int]) -> tuple[int, int, int]:
    """Return a launch's block or cluster as (x, y, z)."""
    x, y, z, *_ = (*counts, 1, 1) if isinstance(counts, Sequence) else (counts, 1, 1)
    return x, y, z


def check_matrices(matrices: object, name: str, modes: str, max_rank: int = 3) -> None:
    """Refuse all but a batch of matrices, whose first two `modes` are named for the error."""
    if not isinstance(matrices, Matrices):
        raise cute.LayoutError(f"`{name}` is a tensor ({modes}, batch), not {matrices!r}")
    if not 3 <= cute.rank(matrices.shape) <= max_rank:
        raise cute.LayoutError(
            f"`{name}` has the modes ({modes}, batch), not the shape {cute.static(matrices.shape)}",
            "Give a lone matrix a batch of 1: "
            "`cute.make_tensor(x, cute.append(x.layout, cute.Layout(1, 0)))`.",
        )


def check_tuple(value: object, name: str, *entries: str) -> None:
    """Refuse all but a tuple with one value for each of `entries`."""
    if not isinstance(value, tuple | list) or len(value) != len(entries):
        error = cute.TraceError if cute.in_kernel() else cute.LayoutError
        found = repr(value) if not isinstance(value, cute.DynamicNumber) else "a single number"
        raise error(f"`{name}` is ({', '.join(entries)}), not {found}")


def check_parameters(function: Callable[..., object], name: str, *parameters: str) -> None:
    """Refuse a callback that cannot be called with one argument for each of `parameters`."""
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise cute.TraceError(
            f"`{name}` is called as `{name}({', '.join(parameters)})`, which "
            f"{getattr(function, '__name__', function)} does not allow",
            "Check its parameters, and the order of the arguments here.",
        ) from None


def check_launch(
    keyword: str, found: Sequence[int], field: str, needed: int | Sequence[int]
) -> None:
    """Refuse a launch whose `keyword`, the block or the cluster, is not the tiling's `field`."""
    if tuple(found) != three_counts(needed):
        raise cute.LaunchError(
            f"the tiling needs a {keyword} of {needed}, but the launch has {tuple(found)}",
            f"Launch with `{keyword}=tiling.{field}`.",
        )


def b_operands(b: Matrices | Sequence[Matrices]) -> list[Matrices]:
    """Return the one or more operands that a mainloop multiplies by A."""
    if isinstance(b, Sequence) and not b:
        raise cute.LayoutError("`b` is a tensor or a tuple of tensors, but this one is empty")
    return list(b) if isinstance(b, Sequence) else [b]


def accumulators_of(acc: Accumulators, count: int) -> list[cute.Tensor]:
    """Return the accumulators of a mainloop that has `count` B operands."""
    accumulators = list(acc) if isinstance(acc, Sequence) else [acc]
    if len(accumulators) != count:
        raise cute.TraceError(
            f"this mainloop has {count} B operands, but `acc` has {len(accumulators)} accumulators",
            "Pass one from `make_accumulator()` for each B.",
        )
    if len({id(x) for x in accumulators}) < count:
        raise cute.TraceError(
            "`acc` holds one accumulator twice, so one product would overwrite another",
            "Call `make_accumulator()` once for each B.",
        )
    return accumulators
