"""torch's adapter, and what the code that exists only for torch needs beyond it."""

from cute_py.tensor.interop.torch.adapter import (
    refuse_tracer as refuse_tracer,
    special_key as special_key,
    torch_dtype as torch_dtype,
)
from cute_py.tensor.interop.torch.autograd import (
    GradientRefusal as GradientRefusal,
    check_untracked as check_untracked,
    has_tangent as has_tangent,
    needs_gradient as needs_gradient,
    refuse_gradient as refuse_gradient,
    set_origin as set_origin,
    withhold_gradient as withhold_gradient,
)
from cute_py.tensor.interop.torch.random import (
    generator_state as generator_state,
    run_watching_draws as run_watching_draws,
)
