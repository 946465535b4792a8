"""Names that their last users have yet to take from `cute_py.tensor.interop`."""

from cute_py.tensor.interop import adapter_of, check_plain_values as check_plain_values


def belongs_to(value: object, library: str) -> bool:
    """Whether `value` is an array of this library."""
    return adapter_of(value).module == library
