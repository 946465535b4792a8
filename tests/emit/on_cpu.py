"""Run a kernel's C++ on the CPU, with a model in the place of each instruction.

The simulator runs the IR, so only this and a GPU check the instructions that the emitter selects.
The threads run one after another, and must not interact.
"""

import contextlib
import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import cute_py as cute
from tests.devices import DEVICES, run
from tests.emit.prelude import PRELUDE

_OLDER = [pytest.param(f"cuda as {arch}", marks=pytest.mark.gpu) for arch in ("sm_75", "sm_80")]
on_each_backend = pytest.mark.parametrize(
    "backend", [*DEVICES, *_OLDER, "sm_75", "sm_80", "sm_90a"]
)
"""The simulator, a GPU with its own and with older instructions, and the C++ of each generation."""

_MODELS = """
struct { int x; } threadIdx, blockIdx;
struct Format { int exponent, mantissa; };
const Format f16{5, 10}, bf16{8, 7}, tf32{8, 10}, f32{8, 23}, e4m3{4, 3}, e5m2{5, 2};
enum Mode { rn, rna, rz, rm, rp };

double decode(Format f, unsigned bits) {
  const int top = (1 << f.exponent) - 1, field = bits >> f.mantissa & top;
  const int one = 1 << f.mantissa, fraction = bits & (one - 1);
  double size = ldexp(fraction + (field ? one : 0), max(field, 1) - top / 2 - f.mantissa);
  if (field == top && f.exponent != 4) size = fraction ? NAN : INFINITY;
  if (size == 480 && f.exponent == 4) size = NAN;
  return bits >> (f.exponent + f.mantissa) & 1 ? -size : size;
}

unsigned encode(Format f, double x, Mode mode = rn) {
  const int width = f.exponent + f.mantissa, bias = (1 << (f.exponent - 1)) - 1;
  const unsigned sign = (unsigned)(signbit(x) != 0) << width;
  const long long infinity = (2ll * bias + 1) << f.mantissa;
  const long long largest = f.exponent == 4 ? 0x7e : infinity - 1;
  if (x != x) return (1u << width) - 1;
  if (isinf(x)) return sign | (width == 7 ? largest : infinity);
  const int exponent = max(ilogb(x), 1 - bias);
  const double ulps = ldexp(fabs(x), f.mantissa - exponent);
  const bool is_inward = mode == rz || mode == (sign ? rp : rm);
  const auto whole = mode == rn ? rint(ulps) : mode == rna ? round(ulps)
                   : is_inward ? floor(ulps) : ceil(ulps);
  const long long bits = ((long long)(exponent + bias - 1) << f.mantissa) + (long long)whole;
  return sign | min(bits, width == 7 || is_inward ? largest : infinity);
}

double ptx_add(double a, double b) { return a + b; }
double ptx_sub(double a, double b) { return a - b; }
double ptx_mul(double a, double b) { return a * b; }
double ptx_fma(double a, double b, double c) { return fma(a, b, c); }
double ptx_neg(double a) { return -a; }
double ptx_abs(double a) { return fabs(a); }
double ptx_min(double a, double b) { return a != a || a < b || (a == b && signbit(a)) ? a : b; }
double ptx_max(double a, double b) { return -ptx_min(-a, -b); }

unsigned ptx_prmt(unsigned a, unsigned b, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    const int choice = selector >> 4 * i & 15;
    const signed char byte = ((unsigned long long)b << 32 | a) >> 8 * (choice & 7);
    result |= (unsigned)(unsigned char)(choice & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

unsigned ptx_lop3(unsigned a, unsigned b, unsigned c, int table) {
  unsigned result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}
"""
_ASM = re.compile(r'asm(?: volatile)?\(\s*"((\S+) [^"]*);"(.*?)\);\n', re.DOTALL)
_OPERAND = re.compile(r'"[=+]?\w"\(((?:[^()]|\([^()]*\))*)\)')


def _model(match):
    """Return the C++ for one `asm` statement."""
    values = _OPERAND.findall(match[3])
    operands = [
        values[int(x[1:])] if x[0] == "%" else x for x in re.findall(r"%\d+|0x\w+", match[1])
    ]
    name, *modifiers = match[2].split(".")
    if name in ("ld", "st"):
        address = operands.pop(-1 if name == "ld" else 0)
        word = f"__UINT{modifiers[-1][1:]}_TYPE__"
        places = [(x, f"(({word}*){address})[{i}]") for i, x in enumerate(operands)]
        form = (
            "{0} = bits_as<__typeof__({0})>({1});" if name == "ld" else "{1} = bits_as<{2}>({0});"
        )
        return "".join(form.format(*pair, word) for pair in places) + "\n"
    return f"{operands[0]} = {_result(name, modifiers, operands[1:])};\n"


def _result(name, modifiers, operands):
    if name == "mov":
        return "{} | (unsigned){} << 16".format(*operands)
    if "wide" in modifiers:
        return "(unsigned long long){} * {}".format(*operands)
    if name == "cvt":
        return _conversion(modifiers, operands)
    if not modifiers[-1].endswith("x2"):
        return f"ptx_{name}({', '.join(operands)})"
    kind = modifiers[-1][:-2]
    halves = (", ".join(f"decode({kind}, {x} >> {shift})" for x in operands) for shift in (0, 16))
    return "{} | {} << 16".format(*(f"encode({kind}, ptx_{name}({x}))" for x in halves))


def _conversion(modifiers, operands):
    mode = modifiers[0] if len(modifiers) > 2 else "rn"
    target, source = (x.removesuffix("x2") for x in modifiers[-2:])
    values = operands[::-1]  # the first operand goes to the upper half
    if source not in ("f32", "f64"):
        shifts = (0, 8) if modifiers[-1].endswith("x2") else (0,)
        values = [f"decode({source}, {operands[0]} >> {shift})" for shift in shifts]
    width = 8 if target[0] == "e" else 16
    bits = " | ".join(f"encode({target}, {x}, {mode}) << {i * width}" for i, x in enumerate(values))
    return {"f32": f"__uint_as_float({bits})", "tf32": f"{bits} << 13"}.get(target, bits)


def launch(backend, kernel, *arrays, grid, block):
    """Launch a kernel of contiguous arrays on one of `on_each_backend`."""
    if not backend.startswith("sm_"):
        device, _, arch = backend.partition(" as ")
        with cute.target(arch) if arch else contextlib.nullcontext():
            return run(device, kernel.launch, *arrays, grid=grid, block=block)
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    static = (cute.Tensor(x.shape, x.dtype) for x in arrays)
    host = cute.jit(lambda *xs: kernel.launch(*xs, grid=grid, block=block))
    text = cute.compile(host, *static, arch=backend).asm["cuda"]
    entry, parameters = re.search(r"\nvoid (\w+)\((.*?)\) {", text, re.DOTALL).groups()
    # The parameters that are no pointers are the arrays' offsets.
    pointers = (f"arrays[{i}]" for i in range(len(arrays)))
    types = (x.strip().rpartition(" ")[0] for x in parameters.split(","))
    arguments = ", ".join(f"({x}){next(pointers)}" if "*" in x else "0" for x in types)
    main = f"""
    extern "C" void launch(void** arrays) {{
      for (blockIdx.x = 0; blockIdx.x < {grid}; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < {block}; ++threadIdx.x) cute_py::{entry}({arguments});
    }}"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cc").write_text(PRELUDE + _MODELS + _ASM.sub(_model, text) + main)
        options = ["-std=c++17", "-w", "-ffp-contract=off", "-shared", "-fPIC"]
        subprocess.run(["g++", *options, "kernel.cc", "-o", "kernel.so"], cwd=folder, check=True)
        addresses = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
        ctypes.CDLL(str(Path(folder, "kernel.so"))).launch(addresses)
