"""Counter-based random numbers: Philox 4x32-10, with one value for each counter.

A value depends only on its seed and counter, so it is the same under any layout, grid or device.
Both are integers of up to 64 bits: numbers, arrays, register tensors or tiles, in any mix.

>>> import numpy as np, cute_py as cute
>>> @cute.kernel
... def dropout(x, seed):
...     i = cute.thread_idx().x
...     x[i] = 2 * x[i] if cute.random.uniform(seed, i) < 0.5 else 0
>>> dropout.launch(x := np.ones(32, np.float32), 7, grid=1, block=32)
>>> np.array_equal(x != 0, uniform(7, np.arange(32)) < 0.5)
True
"""

from cute_py.random.philox import bits, normal, uniform

__all__ = ["bits", "normal", "uniform"]
