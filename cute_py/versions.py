"""The oldest supported version of each dependency, and the refusal of older ones.

pip enforces the bounds only as it installs this package, and another package can undo that. They
are stated in `pyproject.toml` alone, and read from there or from the installed metadata.
"""

import functools
import os
import re
from types import ModuleType

from cute_py.errors import CuteError

_ROOT = os.path.dirname(os.path.dirname(__file__))
# `importlib.metadata` is slow to import, and knows nothing of a bare checkout.
_REQUIREMENT = r'(?m)(?:^Requires-Dist: |")([\w-]+?)(?:<[\d.]+,)?>=([\d.]+)'
_OWN_NAME = r'(?m)^(?:Name: |name = ")cute.py\b'


class VersionError(CuteError, ImportError):
    """A library is older than the oldest that is supported."""


@functools.cache
def lower_bounds() -> dict[str, str]:
    """Return the oldest supported version of each distribution.

    >>> lower_bounds()["ml_dtypes"].startswith("0.")
    True
    """
    try:
        installed = [x for x in os.listdir(_ROOT) if re.fullmatch(r"cute_py-.*\.dist-info", x)]
    except OSError:  # in a zip file
        installed = []
    for path in ("pyproject.toml", *(os.path.join(x, "METADATA") for x in installed)):
        try:
            with open(os.path.join(_ROOT, path), encoding="utf-8") as file:
                text = file.read()
        except OSError:
            continue
        if re.search(_OWN_NAME, text):
            stated = re.findall(_REQUIREMENT, text)
            # Of two extras' bounds the lower comes last, and stays.
            return dict(sorted(stated, key=lambda pair: _numbers(pair[1]), reverse=True))
    return {}


def missed_bound(distribution: str, version: str) -> str | None:
    """Return the distribution's lower bound if `version`, as far as it goes, is below that."""
    bound = lower_bounds().get(distribution, "")
    found = _numbers(version)
    return bound if found < _numbers(bound)[: len(found)] else None


def require(module: ModuleType, distribution: str = "") -> None:
    """Refuse an imported library that is too old."""
    name = distribution or module.__name__
    version = str(getattr(module, "__version__", ""))
    if bound := missed_bound(name, version):
        raise VersionError(
            f"cute_py needs {name} {bound} or later, but this is {version}",
            f"Run `pip install '{name}>={bound}'`.",
        )


def _numbers(version: str) -> tuple[int, ...]:
    release = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, release[0].split("."))) if release else ()
