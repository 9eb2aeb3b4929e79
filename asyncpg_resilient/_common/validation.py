"""Validate the user's arguments."""

import math


def validate_number(
    name: str, value: object, minimum: float, *, exclusive: bool = False, is_whole: bool = False
) -> None:
    """Raise TypeError or ValueError unless `value` is a finite number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value) or value < minimum or (exclusive and value == minimum):
        bound = "greater than" if exclusive else "at least"
        raise ValueError(f"{name} must be finite and {bound} {minimum}, not {value}")
    if is_whole and value % 1:
        raise ValueError(f"{name} must be a whole number, not {value}")
