"""Numbers in JSON that comes in, where only validation tells a float from a `Decimal`."""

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
    if isinstance(data, dict):
        return any(map(holds_written_float, data.values()))
    if isinstance(data, list):
        return any(map(holds_written_float, data))
    return type(data) is WrittenFloat
