"""NumPy's meaning of tile programs on small integers, which are exact in every type.

A tile is a masked array with a second mask, for the elements of which the rules promise nothing.
"""

import itertools
import operator
import types

import numpy as np


class Masked:
    holes = ()
    """For an accumulator that started as a constant, what each addend has lacked."""

    def __init__(self, data, missing=False, unknown=False, is_constant=False):
        self.data, self.missing, self.unknown = np.broadcast_arrays(data, missing, unknown)
        self.data = self.data.astype(np.int64)
        self.shape = self.data.shape
        self.is_constant = is_constant
        """Whether it comes from no memory, and so has no edges of its own."""

    def moved(self, function):
        return Masked(*map(function, (self.data, self.missing, self.unknown)), self.is_constant)

    def __getitem__(self, index):
        return self.moved(lambda x: x[index])

    def reshape(self, *shape):
        return self.moved(lambda x: x.reshape(shape))

    def transpose(self, *axes):
        return self.moved(lambda x: x.transpose(*axes))

    T = property(transpose)

    def to(self, _=None):
        return self

    to_layout = to_shared = to

    def filled(self, value):
        data = np.where(self.missing, value, self.data)
        return Masked(data, False, self.unknown, self.is_constant)

    def _reduced(self, function, identity, axis=None, keepdims=False):
        """A row without elements is missing, but a tile without any may give the identity."""
        data = function(self.filled(identity).data, axis, keepdims=keepdims)
        missing = self.missing.all(axis, keepdims=keepdims)
        is_empty = (self.missing | self.unknown).all()
        unknown = self.unknown.any(axis, keepdims=keepdims) | is_empty
        return Masked(data, missing, unknown, self.is_constant or axis is None)

    def sum(self, *axis, **options):
        return self._reduced(np.sum, 0, *axis, **options)

    def max(self, *axis, **options):
        return self._reduced(np.max, -999, *axis, **options)

    def min(self, *axis, **options):
        return self._reduced(np.min, 999, *axis, **options)

    def cumsum(self, axis, reverse=False):
        return scan(operator.add, self, axis=axis, reverse=reverse)

    def __matmul__(self, other):
        (a, rows), (b, columns) = (
            (x.filled(0), x.sum(i, keepdims=True)) for x, i in ((self, 1), (other, 0))
        )
        both = rows * columns
        return Masked(a.data @ b.data, both.missing, both.unknown)

    def __neg__(self):
        return self * -1


def as_masked(value):
    return value if isinstance(value, Masked) else Masked(value, is_constant=True)


def _elementwise(function):
    def apply(*operands):
        a, b = map(as_masked, operands)
        flags = a.missing | b.missing, a.unknown | b.unknown, a.is_constant and b.is_constant
        return Masked(function(a.data, b.data), *flags)

    return apply


for _name in "add sub mul mod xor gt".split():  # noqa: SIM905
    setattr(Masked, f"__{_name}__", _elementwise(getattr(operator, _name)))


def accumulate(old, new, addend):
    """Return a loop variable's next value, which is the old one where `addend` is missing."""
    old = as_masked(old)
    data = np.where(addend.missing, old.data, new.data)
    unknown = old.unknown | addend.unknown
    if not old.is_constant:  # an addend of the same tensor may bring what it lacks
        return Masked(data, old.missing, unknown | old.missing)
    result = Masked(data, False, unknown, is_constant=True)
    result.holes = (*old.holes, addend.missing)
    return result


def finished(accumulator):
    """One that started as a constant lacks the rows and columns that each addend has lacked."""
    if not accumulator.is_constant:
        return accumulator
    holes = np.array(accumulator.holes)
    untouched = holes.all(0)
    if untouched.all():
        return Masked(accumulator.data, False, True)
    missing = np.False_
    for lines in (holes.all(axis, keepdims=True) for axis in (1, 2)):
        missing = missing | (lines[0] & (lines == lines[0]).all())
    return Masked(accumulator.data, missing, accumulator.unknown | (untouched & ~missing))


def where(test, first, second):
    first, second = as_masked(first), as_masked(second)

    def unknown(own, other):  # a constant has the other side's edges, but not its holes
        return own.unknown | (own.is_constant & (other.missing | other.unknown))

    data = np.where(test.data, first.data, second.data)
    missing = test.missing | np.where(test.data, first.missing, second.missing)
    doubts = test.unknown | np.where(test.data, unknown(first, second), unknown(second, first))
    return Masked(data, missing, doubts, all(x.is_constant for x in (test, first, second)))


def concatenate(tiles, axis):
    parts = [(x.data, x.missing, x.unknown) for x in tiles]
    result = Masked(*(np.concatenate(x, axis) for x in zip(*parts, strict=True)))
    result.is_constant = all(x.is_constant for x in tiles)
    if any(x.is_constant for x in tiles):  # which has the others' edges across the axis
        is_constant = [np.full(x.shape, x.is_constant) for x in tiles]
        is_ragged = (result.missing | result.unknown).any(axis, keepdims=True)
        result.unknown = result.unknown | (np.concatenate(is_constant, axis) & is_ragged)
    return result


def scan(combine, tile, axis, reverse=False):
    data = tile.data.copy()
    step = -1 if reverse else 1
    rows = (np.moveaxis(x, axis, -1)[:, ::step] for x in (data, tile.missing))
    for row, missing in zip(*rows, strict=True):
        places = np.flatnonzero(~missing)
        for before, place in itertools.pairwise(places):
            row[place] = combine(row[before], row[place])
    return Masked(data, tile.missing, tile.unknown.any(axis, keepdims=True), tile.is_constant)


def reduce(combine, tile, axis, keepdims):
    def fold(row):
        return scan(combine, Masked(row[None], row[None] == 999), 1).data[0][row != 999][-1:].sum()

    def function(data, axis, keepdims):
        return np.expand_dims(np.apply_along_axis(fold, axis, data), axis)

    return tile._reduced(function, 999, axis, keepdims)


def _ordered(tile, axis, descending):
    keys = np.where(tile.missing, np.inf, -tile.data if descending else tile.data)
    order = np.argsort(keys, axis, kind="stable")
    values = tile.moved(lambda x: np.take_along_axis(x, order, axis))
    flags = values.missing, tile.unknown.any(axis, keepdims=True), tile.is_constant
    return Masked(values.data, *flags), Masked(order, *flags)


def topk(tile, k, axis):
    return [x.moved(lambda x: x.take(range(k), axis)) for x in _ordered(tile, axis, True)]


def take_along_axis(tile, indices, axis):
    is_outside = (indices.data < 0) | (indices.data >= tile.shape[axis])
    found = tile.moved(lambda x: np.take_along_axis(x, indices.data * ~is_outside, axis))
    flags = found.missing | indices.missing | is_outside, found.unknown | indices.unknown
    return Masked(found.data, *flags, tile.is_constant and indices.is_constant)


def _window(array, shape, coord):
    corner = zip(coord[-2:], shape, strict=True)
    return array[(*coord[:-2], *(slice(i * n, i * n + n) for i, n in corner))]


def _loaded(data, is_there, fill, *sources):
    result = Masked(np.where(is_there, data, fill or 0), ~is_there & (fill is None))
    for source in sources:
        result = result + as_masked(source) * 0
    return result


def load(array, shape, coord, fill=None, mask=True):
    found = _window(array, shape, coord)
    padding = [(0, n - own) for n, own in zip(shape, found.shape, strict=True)]
    is_there = np.pad(np.ones(found.shape, bool), padding) & (as_masked(mask).data != 0)
    return _loaded(np.pad(found, padding), is_there, fill, mask)


def gather(array, indices, fill=None):
    i, j = np.broadcast_arrays(*(x.data for x in indices))
    is_inside = (i >= 0) & (i < array.shape[0]) & (j >= 0) & (j < array.shape[1])
    return _loaded(array[i * is_inside, j * is_inside], is_inside, fill, *indices)


def store(array, value, coord, mask=True, atomic=None):
    """Write to an array of floats, with NaN for what is unknown."""
    target, mask = _window(array, value.shape, coord), as_masked(mask)
    cut = tuple(map(slice, target.shape))
    result = value.filled(0).data[cut] + (target if atomic else 0.0)
    np.copyto(target, result, where=np.broadcast_to(mask.data != 0, value.shape)[cut])
    target[(value.unknown | mask.unknown | (value.missing & (not atomic)))[cut]] = np.nan


def tiles(array, shape, coord):
    axis = coord.index(None)
    steps = range(-(-array.shape[axis] // shape[axis]))
    return [load(array, shape, [k if x is None else x for x in coord]) for k in steps]


def pipeline(*rows, stages, stop):
    return [(k, *tiles) for k, tiles in enumerate(zip(*rows, strict=True))][:stop]


_SAME_NAMES = (where, concatenate, scan, reduce, topk, take_along_axis)
_SAME_NAMES += (load, gather, store, tiles, pipeline)
NAMES = {
    "accumulate": accumulate,
    "finished": finished,
    "maximum": _elementwise(np.maximum),
    "tile": types.SimpleNamespace(
        arange=lambda count: as_masked(np.arange(count)),
        full=lambda shape, value: as_masked(np.full(shape, value)),
        split=lambda t, axis: [
            t.moved(lambda x, i=i: x.take(i, axis)) for i in range(t.shape[axis])
        ],
        join=lambda *parts: concatenate([x[..., None] for x in parts], -1),
        dot=lambda a, b, acc: acc + a @ b,
        sort=lambda *arguments: _ordered(*arguments)[0],
        argsort=lambda *arguments: _ordered(*arguments)[1],
        **{function.__name__: function for function in _SAME_NAMES},
    ),
    "cute": types.SimpleNamespace(range=range, Layout=lambda *modes: None),
}
