"""`FanOut`, the result of a fan-out. The codec stores it in a special form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, NoReturn, TypeVar

from celery_tsumugi.codec.labels import NOT_IN_LABEL
from celery_tsumugi.errors import NotCollectedError

R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True)
class FanOut(Generic[R_co]):
    """A finished fan-out. Reading ``results`` or ``errors`` takes ``collect=True``."""

    total: int
    succeeded: int
    failed: int
    results: Mapping[str, R_co] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)
    cancelled: int = field(default=0, metadata={NOT_IN_LABEL: True})


class Uncollected(FanOut[Any]):
    """A `FanOut` without results. Only the counts are fields, so copying it raises nothing."""

    __dataclass_fields__ = {f.name: f for f in fields(FanOut) if f.type is int}
    _why = (
        "this FanOut has only the counts; give f.fan_out collect=True for its results and errors, "
        "or page through them with context().results(...)"
    )

    def __init__(self, total: int, succeeded: int, failed: int, cancelled: int = 0) -> None:
        vars(self).update(total=total, succeeded=succeeded, failed=failed, cancelled=cancelled)

    def _refuse(self) -> NoReturn:
        raise NotCollectedError(self._why)

    results = errors = property(_refuse)

    def __repr__(self) -> str:
        return f"FanOut({', '.join(f'{name}={count}' for name, count in vars(self).items())})"

    def __eq__(self, other: object) -> bool:
        # If the other is uncollected too, Python then calls its `__eq__` with a plain `FanOut`.
        return FanOut(self.total, self.succeeded, self.failed, cancelled=self.cancelled) == other


class LeftOut(Uncollected):
    _why = (
        'detail="own" leaves out the results and errors that collect=True gathers; '
        'ask for detail="all"'
    )


def map_results(summary: FanOut[Any], change: Callable[[Any], Any]) -> FanOut[Any]:
    if isinstance(summary, Uncollected):
        return summary
    return replace(summary, results={key: change(item) for key, item in summary.results.items()})
