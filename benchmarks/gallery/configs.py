"""For each kernel of the gallery, the few block sizes, warps and stages of which the best counts."""

_PERSISTENT = {"persistent": True}
_PAIRS = {"persistent": True, "cluster": 2}

CONFIGS = {
    "gemm_epilogue": [
        {"shape": (128, 256, 64), **_PAIRS},
        {"shape": (128, 256, 64), **_PERSISTENT},
        {"shape": (128, 256, 64), "stages": 4, **_PAIRS},
        {"shape": (128, 192, 64), **_PAIRS},
        {"shape": (128, 128, 64), "block": 128, **_PAIRS},
        {"shape": (128, 128, 64), "block": 128},
        {"shape": (128, 128, 64), **_PAIRS},
    ],
    "scaled_fp8": [
        {"rows": 128, **_PAIRS},
        {"rows": 128, **_PERSISTENT},
        {"rows": 256, "block": 256, **_PAIRS},
        {"rows": 256, "block": 256, **_PERSISTENT},
        {"rows": 64, **_PAIRS},
    ],
    "grouped_gemm": [
        {"shape": (128, 256, 64)},
        {"shape": (128, 192, 64)},
        {"shape": (256, 128, 64)},
        {"shape": (256, 192, 64), "block": 256},
    ],
    "int4_gemm": [
        {"shape": (16, 64)},
        {"shape": (16, 128)},
        {"shape": (112, 128), "block": 256},
        {"shape": (128, 128), "block": 256},
        {"shape": (128, 64), "block": 128},
        {"shape": (256, 128), "block": 256},
    ],
    "attention": [
        {"shape": (128, 128)},
        {"shape": (128, 128), "ping_pong": False},
        {"shape": (128, 64)},
        {"shape": (64, 128)},
        {"shape": (64, 64)},
        {"shape": (128, 128), **_PERSISTENT},
        {"shape": (128, 128), "ping_pong": False, **_PERSISTENT},
        {"shape": (128, 128), "stages": 2, **_PERSISTENT},
    ],
    "attention_backward": [
        {"by_keys": (64, 128), "by_queries": (128, 128)},
        {"by_keys": (64, 128), "by_queries": (128, 64)},
        {"by_keys": (64, 128), "by_queries": (128, 64), "ping_pong": False},
        {"by_keys": (64, 64), "by_queries": (64, 64)},
        {"by_keys": (64, 128), "by_queries": (128, 128), **_PERSISTENT},
        {"by_keys": (64, 128), "by_queries": (128, 128), "ping_pong": False, **_PERSISTENT},
        {"by_keys": (128, 128), "by_queries": (128, 128), **_PERSISTENT},
    ],
    "paged_decode": [
        {"keys": 32, "block": 32},
        {"keys": 32, "block": 64},
        {"keys": 64, "block": 64},
        {"keys": 64, "block": 128},
        {"keys": 128, "block": 128},
    ],
    "norm_backward": [
        {"blocks_per_sm": 1, "block": 512},
        {"blocks_per_sm": 2, "block": 256},
        {"blocks_per_sm": 2, "block": 512},
        {"blocks_per_sm": 1, "block": 512, "stages": 4},
        {"blocks_per_sm": 2, "block": 256, "stages": 3},
        {"blocks_per_sm": 4, "block": 128},
    ],
}
