"""Types for the values that users type. `parse` checks a dataclass's fields against them."""

import reprlib
from contextlib import suppress
from fractions import Fraction
from numbers import Real
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, ValidationInfo

T = TypeVar("T")


def as_list(value: Any) -> list[Any]:
    """One value, a list, a tuple or an array, as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_number(value: Any) -> float:
    """A finite number, which may be written as a fraction such as 8/255."""
    with suppress(ValueError, ArithmeticError):
        if isinstance(value, Real | str) and not isinstance(value, bool):
            top, _, bottom = value.partition("/") if isinstance(value, str) else (value, "", "")
            return float(Fraction(float(top)) / Fraction(float(bottom or 1)))
    raise ValueError(f"{reprlib.repr(value)} is not a number such as 10, 0.5, 1e-3 or 8/255")


def _pixel_distance(value: Any, info: ValidationInfo) -> float:
    number, limit = parse_number(value), (info.context or {}).get("max_distance", 1)
    if number >= limit and not isinstance(value, Fraction) and "/" not in str(value):
        raise ValueError(f"pixels run from 0 to 1, so write {number:g} as {number:g}/255")
    if number > limit:
        raise ValueError(f"{number * 255:g}/255 is outside 0 to 255/255")
    return number


Number = Annotated[float, BeforeValidator(parse_number)]
NonNegative = Annotated[Number, Field(ge=0)]
# From 0 to below 1.
Share = Annotated[NonNegative, Field(lt=1)]
WholeNumber = Annotated[int, BeforeValidator(parse_number), Field(ge=0)]
Count = Annotated[int, BeforeValidator(parse_number), Field(ge=1)]
# A distance between images whose pixels run from 0 to 1. In L∞, a bare 8 is refused.
PixelDistance = Annotated[float, BeforeValidator(_pixel_distance), Field(ge=0)]
# For a Literal that may be typed in any letter case.
AnyCase = Annotated[T, BeforeValidator(lambda v: v.lower() if isinstance(v, str) else v)]
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(as_list)]
