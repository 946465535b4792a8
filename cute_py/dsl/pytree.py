"""Pytrees, as in JAX and torch: nested values whose nodes can be flattened and unflattened.

A `Registry` says which classes are nodes, and all other values are leaves. Code that needs other
nodes than those of `IMMUTABLES` states its choice in a registry of its own.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from cute_py.layout import Immutable
from cute_py.tensor import DType, Engine, Tensor, indices_of, view

Children = Sequence[object]
Unflatten = Callable[[Children], object]


class NodeType(NamedTuple):
    """How to get a node's children, and how to make a node from its class and new children.

    By default the children are the arguments of the constructor.
    """

    children: Callable[[Any], Children]
    unflatten: Callable[[Any, Sequence[Any]], object] = lambda kind, children: kind(*children)


Nodes = Mapping[type, NodeType | None]


def is_frozen_dataclass(value: object) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return options is not None and options.frozen


def _unflatten_dataclass(kind: type, children: Children) -> object:
    result: object = object.__new__(kind)  # `__init__` has run once, and may have side effects
    for field, child in zip(dataclasses.fields(kind), children, strict=True):
        object.__setattr__(result, field.name, child)
    return result


TUPLE = NodeType(tuple, lambda kind, children: getattr(kind, "_make", tuple)(children))
LIST = NodeType(lambda x: x, lambda _, children: list(children))
SET = NodeType(tuple, lambda kind, children: kind(children))
DICT = NodeType(lambda x: tuple(x.items()), lambda _, children: dict(children))
DATACLASS = NodeType(
    lambda x: [getattr(x, field.name) for field in dataclasses.fields(x)], _unflatten_dataclass
)
LAYOUT = NodeType(lambda x: x._parts())  # the constructor's arguments, as `Immutable` declares
TENSOR = NodeType(
    lambda x: (x.engine, x.layout, x.offset, x.bounds, indices_of(x)),
    lambda _, children: view(*children),
)


def attributes(*names: str) -> NodeType:
    """Return the type of a node whose children are these attributes."""
    return NodeType(lambda node: [getattr(node, name) for name in names])


METHOD = attributes("__self__", "__func__")
PARTIAL = attributes("func", "args", "keywords")


class Registry:
    """A choice of nodes. The first class that matches decides, and None makes it a leaf.

    With `exact`, subclasses do not match. With `records`, any other frozen dataclass is a node.
    """

    def __init__(self, nodes: Nodes, *, exact: bool = False, records: bool = False) -> None:
        self.nodes = nodes
        self._exact = exact
        self._records = records
        self._bases = () if exact else tuple(nodes)

    def extended(self, nodes: Nodes) -> Registry:
        """Return a registry in which `nodes` take precedence."""
        kept = {kind: node for kind, node in self.nodes.items() if kind not in nodes}
        return Registry({**nodes, **kept}, exact=self._exact, records=self._records)

    def _node_type(self, value: object) -> NodeType | None:
        if type(value) in self.nodes:
            return self.nodes[type(value)]
        if isinstance(value, self._bases):
            return next(node for kind, node in self.nodes.items() if isinstance(value, kind))
        return DATACLASS if self._records and is_frozen_dataclass(value) else None

    def children(self, value: object) -> Children | None:
        """Return the children of a node, or None for a leaf."""
        node = self._node_type(value)
        return None if node is None else node.children(value)

    def flatten_one_level(self, value: object) -> tuple[Children, Unflatten] | None:
        """Return the children of a node and how to unflatten them, or None for a leaf."""
        node = self._node_type(value)
        if node is None:
            return None
        return node.children(value), partial(node.unflatten, type(value))

    def leaves(self, value: object) -> Iterator[object]:
        children = self.children(value)
        if children is None:
            yield value
        for child in children or ():
            yield from self.leaves(child)

    def map_leaves(
        self, value: object, convert: Callable[[Any], object], whole: tuple[type, ...] = ()
    ) -> Any:
        """Return `value` with `convert` applied to each leaf, and to each instance of `whole`."""
        node = None if isinstance(value, whole) else self._node_type(value)
        if node is None:
            return convert(value)
        children = node.children(value)
        converted = [self.map_leaves(child, convert, whole) for child in children]
        is_unchanged = all(map(operator.is_, converted, children))
        return value if is_unchanged else node.unflatten(type(value), converted)


IMMUTABLES = Registry(
    {tuple: TUPLE, Tensor: TENSOR, Immutable: LAYOUT, Engine: None, DType: None}, records=True
)
"""What may hold traced values as an argument of a kernel or through run-time control flow."""
CONTAINERS = IMMUTABLES.extended({list: LIST, dict: DICT})
_COLLECTIONS = Registry({tuple: TUPLE, list: LIST, set: SET, frozenset: SET, dict: DICT})
STATIC_ARGUMENTS = _COLLECTIONS.extended({MethodType: METHOD, partial: PARTIAL})
"""What is often made anew for each call, and so must be compared by its children."""
TUPLES = Registry({tuple: TUPLE})
PLAIN_TUPLES = Registry({tuple: TUPLE}, exact=True)
PLAIN_SEQUENCES = PLAIN_TUPLES.extended({list: LIST})

map_leaves = IMMUTABLES.map_leaves
