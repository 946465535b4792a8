"""What follows from an analysis trace: the block's size, each tile's layout, and dead results."""

from __future__ import annotations

import collections
import math

from cute_py.hardware import MAX_BLOCK_THREADS, VECTOR_BYTES, WARP_SIZE
from cute_py.tile.bits import BasisMap, Bit, BitLayout, bits_of, coalesced, padded
from cute_py.tile.program import AccessRecord, Node, Program

_ELEMENTS_PER_THREAD = 32
_FEWEST_THREADS = 2 * WARP_SIZE

Neighbours = dict[Node, list[tuple[Node, BasisMap]]]


def elements(node: Node) -> int:
    """Return the size of a tile, padding included."""
    return math.prod(padded(node.shape))


def choose_threads(analysis: Program) -> int:
    """Return the size of block that suits a kernel's products, or else its largest tile."""
    largest = max(map(elements, analysis.all(Node)), default=1)
    wanted = analysis.wanted_threads or largest // _ELEMENTS_PER_THREAD
    return analysis.demanded_threads or min(max(wanted, _FEWEST_THREADS), MAX_BLOCK_THREADS)


def infer_layouts(analysis: Program) -> dict[Node, BitLayout]:
    """Spread layouts along links: first those that are demanded, then those that memory prefers.

    A tile takes the first that reaches it, and is converted for any use that needs another.
    """
    nodes, neighbours = analysis.all(Node), _neighbours(analysis)
    layouts = {node: node.layout for node in nodes if node.layout}
    register_bits = _wanted_register_bits(nodes, neighbours)

    def spread(pending: collections.deque[Node]) -> None:
        while pending:
            node = pending.popleft()
            for other, names in neighbours[node]:
                if other not in layouts:
                    layout = layouts[node].renamed(other.shape, names)
                    layouts[other] = layout.with_register_bits(other.register_bits)
                    pending.append(other)

    spread(collections.deque(layouts))
    for node in sorted(nodes, key=lambda node: (-elements(node), node.preferred is None)):
        if node not in layouts:
            last = len(node.shape) - 1
            vector = node.dtype.count_in(VECTOR_BYTES)
            layout = node.preferred or coalesced(node.shape, last, vector, analysis.threads)
            layouts[node] = layout.with_register_bits(register_bits[node])
            spread(collections.deque([node]))
    return layouts


def _neighbours(analysis: Program) -> Neighbours:
    """Return for each tile those whose layout follows from its own."""
    neighbours: Neighbours = collections.defaultdict(list)
    for part, whole, names in analysis.links:
        neighbours[whole].append((part, names))
        if all(bit in names or bit in whole.register_bits for bit in bits_of(whole.shape)):
            neighbours[part].append((whole, {own: theirs for theirs, own in names.items()}))
    return neighbours


def _wanted_register_bits(nodes: list[Node], neighbours: Neighbours) -> dict[Node, set[Bit]]:
    """Return the bits of each tile that spare a `split` or `join` a conversion, in registers."""
    register_bits = {node: set(node.register_bits) for node in nodes}
    pending = [node for node in nodes if node.register_bits]
    while pending:
        node = pending.pop()
        for other, names in neighbours[node]:
            wanted = {names[bit] for bit in register_bits[node] if bit in names}
            if not wanted <= register_bits[other]:
                register_bits[other] |= wanted
                pending.append(other)
    return register_bits


def warn_of_dropped_results(analysis: Program) -> None:
    """Warn of each line with a product or a `+=` of which no result has any effect."""
    written = {access.node for access in analysis.all(AccessRecord) if access.kind != "read"}
    matter: set[Node] = set()
    for node in reversed(analysis.all(Node)):
        has_effect = node in written or node.goes_to or node.uses > len(node.users)
        if has_effect or not matter.isdisjoint(node.users):
            matter.add(node)
    for line, nodes in analysis.expected.items():
        if line and matter.isdisjoint(nodes):
            line.warn(
                "the tile that this line computes is never used. A tile never changes, so write "
                "`acc = tile.dot(a, b, acc)`, and have a helper return the result of its `+=`"
            )
