"""The cases reach every example and shipped kernel, and raise no alarm under any schedule."""

import ast

import pytest

from cute_py.ir import Call, walk
from tests.mutation.kernels import ROOT, cases
from tests.mutation.launches import launches_of

on_each_case = pytest.mark.parametrize("case", cases())


def kernels_defined(source):
    """Return the names of the functions, nested ones too, that are decorated as kernels."""

    def is_kernel(decorator):
        return ast.unparse(getattr(decorator, "func", decorator)).split(".")[-1] == "kernel"

    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return [node.name for node in functions if any(map(is_kernel, node.decorator_list))]


def test_kernels_are_found_however_they_are_written():
    source = """
@cute.kernel
def plain(): ...
@cute.jit
def host():
    @cute_py.kernel(passes=[unroll])
    def nested(): ...
class Layer:
    @kernel
    def method(self): ...
"""
    assert kernels_defined(source) == ["plain", "nested", "method"]


def test_every_kernel_has_a_case():
    defined = {
        (path.resolve(), name)
        for folder in ("examples", "cute_py")
        for path in (ROOT / folder).rglob("*.py")
        if path.parent.name != "gallery"  # whose barriers all come from the tile compiler
        for name in kernels_defined(path.read_text("utf-8"))
    }
    kernels = [launch.kernel for case in cases() for launch in launches_of(case)]
    files = {(x.line.file, kernel.name) for kernel in kernels for x in walk(kernel.body) if x.line}
    missed = defined - {((ROOT / file).resolve(), name) for file, name in files}
    assert defined and not missed, (
        f"No case launches {', '.join(f'{name} of {path.name}' for path, name in missed)}. Launch "
        "an example's kernels from its `main(place)`, and add a case for a shipped kernel to "
        "tests/mutation/kernels.py, with inputs that make each ring wrap round."
    )


@pytest.mark.parametrize(
    ("case", "family", "texts"),
    [
        ("pipeline/plain_reads", "fence_proxy_async", ["pipe.release()"]),
        ("hopper/multicast", "mbarrier_wait", ["self.pipeline = kind(", ".produce()", ".wait()"]),
    ],
)
def test_what_a_pipeline_adds_at_the_end_has_the_line_that_asked_for_it(case, family, texts):
    calls = (x for x in walk(launches_of(case)[0].kernel.body) if isinstance(x, Call))
    lines = {call.line.text for call in calls if call.instruction.family == family}
    assert len(lines) == len(texts) and all(any(x in line for line in lines) for x in texts), lines


def assert_no_alarm(case, **options):
    for launch in launches_of(case):
        assert launch.repeats_with(launch.kernel, **options), options


@on_each_case
def test_no_alarm_under_any_schedule(case):
    """Catching the launches has already run them under the default schedule, which is late."""
    assert_no_alarm(case, schedule="eager")
    assert_no_alarm(case, schedule="random", seed=0)


@pytest.mark.slow
@on_each_case
def test_no_alarm_under_more_random_schedules(case):
    for seed in range(1, 8):
        assert_no_alarm(case, schedule="random", seed=seed)


@pytest.mark.gpu
@on_each_case
def test_right_on_a_gpu(case):
    cases()[case]("cuda")
