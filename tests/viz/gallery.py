"""One figure of every kind."""

import numpy as np
import sympy

import cute_py as cute
from cute_py import Layout
from cute_py.viz import draw


@cute.kernel
def transpose(x, y):
    lane, warp, _ = cute.thread_idx()
    tile = cute.make_smem_tensor(Layout((32, 32), (32, 1)), "f32")
    tile[warp, lane] = x[warp, lane]
    cute.sync_threads()
    y[warp, lane] = tile[lane, warp]  # a < b & <b>


def profiled_run():
    x = np.ones((32, 32), np.float32)
    with cute.simulation(profile=True) as run:
        transpose.launch(x, np.zeros_like(x), grid=1, block=(32, 32))
    return run


def ldmatrix_copy():
    mma = cute.make_tiled_mma(cute.atoms.mma_sync("f16"))
    return cute.make_tiled_copy_A(cute.atoms.ldmatrix("f16"), mma)


def figures():
    m, n = sympy.symbols("M N", positive=True, integer=True)
    data = cute.from_dlpack(np.arange(70, dtype=np.float32).reshape(7, 10) / 4)
    corner = cute.local_tile(data, (4, 4), (1, 2))
    where = cute.make_identity_tensor((5, 6))
    huge = cute.Tensor((65536, 65536))
    atom = cute.atoms.mma_sync("f16")
    tiles = {"plain": "(16,64):(64,1)", "swizzled": cute.make_smem_layout((16, 64), "f16")}
    return {
        "layouts": draw(
            [
                "(4,8):(8,1)",
                "((2,2,2),(2,4)):((1,4,16),(2,32))",
                "(2,3,(2,2)):(1,2,(6,0))",
                "(4,10):(1@0,1@1)",
                Layout(((4, 10),)),
                Layout((m, (4, n)), (4 * n + 1, (1, 4))),
                cute.Swizzle(3, 3, 3),
                Layout((0, 3)),
            ],
            "a < b & <b> \x1b 布局的图片 " + "long " * 30 + "宽" * 70,
        ),
        "tensors": draw([data, corner, cute.local_tile(where, (4, 4), (1, 1))]),
        "parts": draw(
            [
                draw([corner, data[2, None]], within=data),
                draw(cute.local_tile(where, (4, 4), (1, 1)), within=where),
                draw(Layout((4, 3)), within=Layout(10)),
            ]
        ),
        "huge": draw(huge.layout),
        "huge_part": draw(cute.local_tile(huge, (8, 8), (100, 3)), within=huge),
        "threads": draw(
            [
                cute.make_layout_tv(Layout((4, 4), (4, 1)), Layout((2, 2))),
                ((4, 8), Layout(((4, 2), 4), ((1, 0), 8))),
                draw([cute.Swizzle(3, 3, 3), Layout((4, 8), (9, 1))], dtype="f16"),
            ]
        ),
        "conflicts": draw(tiles, access=ldmatrix_copy()),
        "mma": draw(atom),
        "tiled_mma": draw(cute.make_tiled_mma(atom, (1, 2, 1))),
        "wgmma": draw(cute.atoms.warpgroup_mma("bf16", 128)),
        "copies": draw([cute.atoms.ldmatrix("f16", 1), cute.atoms.vector_copy("f32")]),
        "tiled_copy": draw(ldmatrix_copy()),
        "profile": draw(profiled_run()),
    }
