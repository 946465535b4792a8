"""What a C++ compiler for the CPU lacks of CUDA's built-in names."""

PRELUDE = """
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#define __device__
#define __global__
#define __forceinline__
#define __launch_bounds__(...)
template <class T, class S> T bits_as(S x) { T y{}; memcpy(&y, &x, sizeof(T) < sizeof(S) ? sizeof(T) : sizeof(S)); return y; }
template <class T> void show(T x) { printf("%llu ", bits_as<unsigned long long>(x)); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class T, T low, T high> T saturate(double x) { return x <= low ? low : x >= high ? high : (T)x; }
#define __float_as_uint bits_as<unsigned, float>
#define __float_as_int bits_as<int, float>
#define __uint_as_float bits_as<float, unsigned>
#define __int_as_float bits_as<float, int>
#define __double_as_longlong bits_as<long long, double>
#define __longlong_as_double bits_as<double, long long>
""" + "".join(  # noqa: E501
    f"#define __{source}2{name}_{mode}(x) saturate<{arguments}>({function}(x))\n"
    for mode, function in {"rz": "trunc", "rn": "rint", "rd": "floor", "ru": "ceil"}.items()
    for source in ("float", "double")
    for name, arguments in {
        "int": "int, INT_MIN, INT_MAX",
        "uint": "unsigned, 0, UINT_MAX",
        "ll": "long long, LLONG_MIN, LLONG_MAX",
        "ull": "unsigned long long, 0, ULLONG_MAX",
    }.items()
)
