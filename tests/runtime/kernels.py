"""Small kernels for tests of what is passed to a call, and of where it runs."""

import cute_py as cute


@cute.kernel
def copy_kernel(x, y):
    i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
    if i < cute.size(x):
        y[i] = x[i]


@cute.kernel
def double_kernel(x, y):
    i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
    if i < cute.size(x):
        y[i] = x[i] * 2


def launch(kernel, x, y, **options):
    kernel.launch(x, y, grid=cute.ceil_div(cute.size(tuple(x.shape)), 64), block=64, **options)


@cute.jit
def copied(x):
    y = cute.empty(x.shape, like=x)
    launch(copy_kernel, x, y)
    return y


@cute.jit
def doubled(x):
    y = cute.empty(x.shape, like=x)
    launch(double_kernel, x, y)
    return y


@cute.jit
def quadrupled(x):
    """The first result is scratch, and the second is allocated beside it."""
    return doubled(doubled(x))


@cute.jit
def double_into(x, y):
    launch(double_kernel, x, y)


@cute.jit
def quadrupled_on(x, first, second):
    """Each of its two kernels runs on the stream that is given for it."""
    scratch, y = (cute.empty(x.shape, like=x) for _ in range(2))
    launch(double_kernel, x, scratch, stream=first)
    launch(double_kernel, scratch, y, stream=second)
    return y


@cute.jit
def double_both(x, y, first, u, v, second):
    launch(double_kernel, x, y, stream=first)
    launch(double_kernel, u, v, stream=second)
