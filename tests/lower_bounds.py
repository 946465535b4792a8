"""`python -m tests.lower_bounds EXTRA...` prints pins to the oldest versions that the extras allow.

The required dependencies are always among them. It needs nothing to be installed.
"""

import re
import sys
import tomllib
from pathlib import Path


def pins(*extras):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    optional = [x for extra in extras for x in project["optional-dependencies"][extra]]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", x) for x in (*project["dependencies"], *optional))
    return [f"{bound[1]}=={bound[2]}" for bound in bounds]


if __name__ == "__main__":
    print(*pins(*sys.argv[1:]))
