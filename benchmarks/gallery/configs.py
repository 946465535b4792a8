"""For each kernel, the few block sizes, warps and stages of which the best counts."""

_PERSISTENT = {"persistent": True}
_PAIRS = {"persistent": True, "cluster": 2}

CONFIGS = {
    "gemm_epilogue": [
        {"shape": (128, 256, 64), **_PAIRS},
        {"shape": (128, 256, 64), **_PERSISTENT},
        {"shape": (128, 192, 64), **_PAIRS},
        {"shape": (128, 192, 64), **_PERSISTENT},
        {"shape": (128, 128, 64), "block": 128, **_PAIRS},
    ],
    "scaled_fp8": [
        {"rows": 128, **_PERSISTENT},
        {"rows": 128, **_PAIRS},
        {"rows": 64, **_PERSISTENT},
    ],
    "grouped_gemm": [
        {"shape": (128, 256, 64)},
        {"shape": (128, 192, 64)},
        {"shape": (192, 192, 64), "block": 256},
        {"shape": (256, 192, 64), "block": 256},
    ],
    "int4_gemm": [
        {"shape": (16, 64)},
        {"shape": (32, 64)},
        {"shape": (64, 64)},
        {"shape": (112, 64), "block": 128},
        {"shape": (128, 128), "block": 128},
        {"shape": (256, 128), "block": 256, **_PERSISTENT},
    ],
    "attention": [
        {"shape": (128, 128), **_PERSISTENT},
        {"shape": (128, 128)},
        {"shape": (128, 64), **_PERSISTENT},
        {"shape": (128, 64), "block": 128, "producer": False},
        {"shape": (64, 64), "producer": False},
        {"shape": (64, 64)},
    ],
    "attention_backward": [
        {"by_keys": (64, 128), "by_queries": (128, 128), **_PERSISTENT},
        {"by_keys": (64, 128), "by_queries": (128, 64), **_PERSISTENT},
        {"by_keys": (128, 128), "by_queries": (128, 128), **_PERSISTENT},
        {"by_keys": (64, 128), "by_queries": (128, 128)},
        {"by_keys": (64, 64), "by_queries": (64, 64), "producer": False},
    ],
    "paged_decode": [
        {"keys": 64, "block": 64},
        {"keys": 64, "block": 128},
        {"keys": 128, "block": 128},
        {"keys": 128, "block": 256},
    ],
    "norm_backward": [
        {"blocks_per_sm": 1, "block": 512},
        {"blocks_per_sm": 2, "block": 256},
        {"blocks_per_sm": 2, "block": 512},
        {"blocks_per_sm": 1, "block": 512, "stages": 4},
        {"blocks_per_sm": 3, "block": 256},
        {"blocks_per_sm": 3, "block": 128, "stages": 3},
    ],
    "cross_entropy": [
        {"chunk": 32768, "block": 1024},
        {"chunk": 16384, "block": 1024},
        {"chunk": 16384, "block": 512},
        {"chunk": 16384, "block": 512, "stages": 3},
        {"chunk": 8192, "block": 512},
        {"chunk": 4096, "block": 256},
    ],
    "topk_routing": [
        {"rows": 8, "block": 32},
        {"rows": 16, "block": 128},
        {"rows": 16, "block": 64},
        {"rows": 32, "block": 64},
        {"rows": 64, "block": 128},
    ],
    "chunked_scan": [
        {"chunk": 256, "block": 32},
        {"chunk": 512, "block": 32},
        {"chunk": 512, "block": 128},
        {"chunk": 1024, "block": 128},
        {"chunk": 1024, "block": 128, "stages": 3},
        {"chunk": 2048, "block": 256},
    ],
    "sort": [
        {"rows": 1, "block": 32},
        {"rows": 1, "block": 64},
        {"rows": 1, "block": 128},
        {"rows": 4, "block": 128},
        {"rows": 4, "block": 64},
    ],
}
