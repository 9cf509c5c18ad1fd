"""Keeps every digit of the numbers in JSON that users submit.

The parser cannot know whether a number is meant as a float or as a `Decimal`; only validation can.
So a number that a float would round is read as a `WrittenFloat`, which still has its digits.
"""

from decimal import Decimal, InvalidOperation

from celery_tsumugi.errors import InvalidInputError

# Python's own bound on the digits of an int. Sums with larger exponents take very long.
_MAX_EXPONENT = 4300


class WrittenFloat(float):
    """A float that remembers its digits. pydantic makes a `Decimal` from a float's ``str``."""

    __slots__ = ("_digits",)

    def __init__(self, digits: str) -> None:
        self._digits = digits

    def __str__(self) -> str:
        return self._digits


def read_float(digits: str) -> float:
    if repr(number := float(digits)) == digits:
        return number
    try:
        in_range = abs(Decimal(digits).adjusted()) <= _MAX_EXPONENT
    except InvalidOperation:
        in_range = False
    if not in_range:
        raise InvalidInputError(
            f"the number {digits[:40]} is out of range; an exponent may be at most {_MAX_EXPONENT}"
        )
    return WrittenFloat(digits)


def holds_written_float(data: object) -> bool:
    # Each list or dict is walked once, however often the value repeats it.
    pending, seen = [data], set()
    while pending:
        if type(part := pending.pop()) is WrittenFloat:
            return True
        if isinstance(part, dict | list) and id(part) not in seen:
            seen.add(id(part))
            pending += part.values() if isinstance(part, dict) else part
    return False


def unrounded(value: object) -> object:
    """For a value with no declared type: a number that a float would round becomes a `Decimal`."""
    try:
        return _unrounded(value) if holds_written_float(value) else value
    except RecursionError:
        # The codec refuses such a value, and says why.
        return value


def _unrounded(value: object) -> object:
    if type(value) is WrittenFloat:
        written = Decimal(str(value))
        return value if written == Decimal(repr(float(value))) else written
    if isinstance(value, dict):
        return {key: _unrounded(item) for key, item in value.items()}
    return list(map(_unrounded, value)) if isinstance(value, list) else value
