"""Checks on the numbers and arrays that users pass in."""

import math
from numbers import Integral, Real
from types import UnionType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ibpbench.errors import InputError


def require_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Refuse a `value` that is not a `kind`, which `wanted` puts into words."""
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {wanted}, not {type(value).__name__}")


def whole_number(name: str, value: object, *, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def non_negative(name: str, value: object) -> float:
    """`value` as a finite float that is not negative."""
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(value)


def positive(name: str, value: object) -> float:
    """`value` as a finite float above zero."""
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a finite, positive number, not {value!r}")
    return float(value)


def finite_number(name: str, value: object) -> float:
    """`value` as a finite float."""
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def fraction(name: str, value: object) -> float:
    """`value` as a float from 0 to 1."""
    number = finite_number(name, value)
    if not 0 <= number <= 1:
        raise InputError(f"{name} must lie between 0 and 1, not {value!r}")
    return number


def switch(name: str, value: object) -> bool:
    """`value` as a bool. Numbers and words are refused."""
    require_type(name, value, bool | np.bool_, "true or false")
    return bool(value)


def real_array(name: str, value: ArrayLike) -> NDArray[Any]:
    """`value` as a float array: float32 and float64 are not copied, and the rest become float64."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be a rectangular array of numbers") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)


def finite_array(name: str, value: ArrayLike) -> NDArray[Any]:
    """`real_array`, with NaN and infinity refused."""
    array = real_array(name, value)
    # The extremes carry any NaN or infinity, and need no temporary as large as the array.
    if array.size and not (np.isfinite(array.min()) and np.isfinite(array.max())):
        index = np.unravel_index(np.argmin(np.isfinite(array)), array.shape)
        raise InputError(
            f"{name} must be finite, but holds NaN or infinity, first at {list(map(int, index))}"
        )
    return array


def _unwrapped(value: object) -> object:
    """The Python number in a NumPy scalar, or in an array without axes such as `np.load` gives."""
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value
