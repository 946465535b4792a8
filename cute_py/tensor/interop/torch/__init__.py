"""torch's adapter. Only code that exists for torch imports the modules here."""

from cute_py.tensor.interop.torch.random import (
    generator_state as generator_state,
    run_watching_draws as run_watching_draws,
)
