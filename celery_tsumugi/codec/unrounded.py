"""Numbers in JSON that has no declared type, such as an event's value."""

from decimal import Decimal

from celery_tsumugi.codec.numbers import WrittenFloat, holds_written_float


def unrounded(value: object) -> object:
    """A number from `parse_json` that a float would change becomes a `Decimal`."""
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
