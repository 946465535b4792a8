"""A name that its last user has yet to take from `cute_py.tensor.interop`."""

from cute_py.tensor.interop import COMMON

before_host_write = COMMON.before_host_write
