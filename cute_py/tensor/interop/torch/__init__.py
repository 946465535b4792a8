"""torch's adapter. Only code that exists for torch imports the modules here."""

# mypy: implicit-reexport
from cute_py.tensor.interop.torch.random import generator_state, run_watching_draws
