"""The hook by which things show themselves in IPython. It is all that they know of `viz`."""

from cute_py.errors import CuteError


class Drawn:
    """Gives a class its picture as a cell's last value, and leaves `str` and `repr` alone.

    A class that `viz` does not know defines `__drawn_as__(self)`, which returns anything that
    `draw` takes, such as `{"a caption": (tile, layout_tv)}`.
    """

    __slots__ = ()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        from cute_py.viz import draw

        try:
            return draw(self)._repr_mimebundle_()
        except CuteError:  # such as a traced layout, for which IPython then prints the `repr`
            return {}
