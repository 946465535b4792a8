"""Element types and tensors."""

import ml_dtypes
import numpy

from cute_py import versions

versions.require(numpy)
versions.require(ml_dtypes)
