"""Advice for the names and keywords that users bring from Triton, torch and NumPy."""

from collections.abc import Mapping


class Spellings:
    """A table from foreign names to what to write instead.

    A key lists names, and `prefix*` stands for all that start so. In the advice, `{name}` is the
    foreign name, or what follows the prefix.

    >>> table = Spellings({"exp log": "use math.{name}", "atomic_*": "use atomic(x).{name}"})
    >>> table.no_attribute("a Tile", "atomic_add")
    AttributeError("a Tile has no attribute 'atomic_add'; use atomic(x).add")
    >>> table.advice("x", "log"), table.advice("x")
    ('use math.log', '')
    """

    def __init__(self, table: Mapping[str, str]) -> None:
        self._table = {name: advice for names, advice in table.items() for name in names.split()}
        self._prefixes = [name[:-1] for name in self._table if name.endswith("*")]

    def advice(self, *names: str) -> str:
        """Return the advice for the first of `names` that has any, or ""."""
        for name in names:
            if name in self._table:
                return self._table[name].replace("{name}", name)
            for prefix in self._prefixes:
                if name.startswith(prefix):
                    return self._table[f"{prefix}*"].replace("{name}", name.removeprefix(prefix))
        return ""

    def no_attribute(self, owner: str, name: str) -> AttributeError:
        """Return the error for the `__getattr__` of `owner` to raise."""
        problem = f"{owner} has no attribute {name!r}"
        advice = self.advice(name)
        return AttributeError(f"{problem}; {advice}" if advice else problem, name=name)
