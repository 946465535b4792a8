"""The simulator: it runs a kernel's IR on CPU arrays, and reports what the hardware forbids.

Many warps and blocks run at once, as the axes of NumPy arrays. Each instruction family has a model
in `instructions`, in a module named like the one in `atoms` that describes it.
"""

# mypy: implicit-reexport
import importlib
import pkgutil

from cute_py.sim import instructions
from cute_py.sim.launch import simulate
from cute_py.sim.machine.empty import track_unwritten
from cute_py.sim.machine.memory import MappedArray
from cute_py.sim.occupancy import SM_COUNT, resident_clusters
from cute_py.sim.options import Options
from cute_py.sim.summary import Counts, LaunchSummary, Profile, SimulationRun, table_cells

for _module in pkgutil.walk_packages(instructions.__path__, f"{instructions.__name__}."):
    importlib.import_module(_module.name)  # importing a family registers its models
