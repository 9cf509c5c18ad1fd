"""Node options: what users write, the plain form that is stored, and the merged result."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict

from celery_tsumugi.model.celery_options import check_celery_options
from celery_tsumugi.model.names import Duration, check_count, check_seconds, check_text, suggestion

MAX_PRIORITY = 2**21 - 1

# Stands for a backoff function in stored options; the worker's code has the function.
BY_FUNCTION = "function"

Guarantee = Literal["at-least-once", "at-most-once"]


@dataclass(frozen=True)
class Backoff:
    """The wait before a retry. With ``jitter`` it is between half and all of the value."""

    base: float
    factor: float
    cap: float
    jitter: bool

    @classmethod
    def exponential(
        cls, base: Duration = 1, factor: float = 2, cap: Duration = 3600, jitter: bool = True
    ) -> "Backoff":
        if not factor >= 1:
            raise ValueError(f"factor must be at least 1, not {factor!r}")
        base = check_seconds(base, "base", zero=True)
        return cls(base, float(factor), check_seconds(cap, "cap", zero=True), jitter)

    @classmethod
    def fixed(cls, delay: Duration, jitter: bool = False) -> "Backoff":
        seconds = check_seconds(delay, "delay", zero=True)
        return cls(seconds, 1.0, seconds, jitter)

    def delay(self, attempt: int, chance: float) -> float:
        """After the ``attempt``-th failure; ``chance`` lies between 0 and 1."""
        try:
            seconds = min(self.base * self.factor ** (attempt - 1), self.cap)
        except OverflowError:
            seconds = self.cap if self.base else 0.0
        return seconds * (1 + chance) / 2 if self.jitter else seconds


@dataclass(frozen=True)
class Rate:
    """At most ``limit`` starts in any ``per`` seconds."""

    limit: int
    per: Duration = 1

    def __post_init__(self) -> None:
        check_count(self.limit, "a rate's limit")
        check_seconds(self.per, "per")


class NodeOptions(TypedDict, total=False):
    max_attempts: int
    backoff: Backoff | Callable[[int], Duration]
    timeout: Duration | Callable[..., Duration | None] | None
    guarantee: Guarantee
    max_stalls: int
    delay: Duration | None
    queue: str | Callable[..., str | None] | None
    inline: bool | None
    priority: int
    concurrency: int | None
    rate: Rate | None
    concurrency_key: str | Callable[..., object] | None
    key_concurrency: int
    celery_options: Mapping[str, Any]


class Options(NamedTuple):
    """The options in force for one node, merged from their stored forms."""

    max_attempts: int = 1
    # `Backoff`'s fields, {"table": [seconds, ...]}, or BY_FUNCTION.
    backoff: Any = astuple(Backoff.exponential())
    timeout: float | None = None
    guarantee: Guarantee = "at-most-once"
    max_stalls: int = 3
    delay: float | None = None
    queue: str | None = None
    # None is automatic.
    inline: bool | None = None
    priority: int = 0
    concurrency: int | None = None
    rate: tuple[int, float] | None = None
    concurrency_key: str | None = None
    key_concurrency: int = 1
    celery_options: Mapping[str, Any] | None = None
    # The `eta` of a canvas's task.
    not_before: float | None = None


@dataclass(frozen=True)
class CheckedOptions:
    """Options split into what can be stored and what must be called."""

    values: Mapping[str, Any]
    functions: Mapping[str, Callable[..., Any]]

    def over(self, weaker: "CheckedOptions") -> "CheckedOptions":
        if self is NO_OPTIONS or weaker is NO_OPTIONS:
            return weaker if self is NO_OPTIONS else self
        given = self.values.keys() | self.functions.keys()
        values = {k: v for k, v in weaker.values.items() if k not in given} | dict(self.values)
        if inherited := weaker.values.get("celery_options"):
            values["celery_options"] = {**inherited, **values["celery_options"]}
        return CheckedOptions(
            values,
            {k: f for k, f in weaker.functions.items() if k not in given} | dict(self.functions),
        )


NO_OPTIONS = CheckedOptions({}, {})


def check_options(given: Mapping[str, Any]) -> CheckedOptions:
    values: dict[str, Any] = {}
    functions = {}
    for name, value in given.items():
        if name not in _CHECKS:
            raise ValueError(f"unknown option {name!r}{suggestion(name, _CHECKS)}")
        if callable(value) and name in _MAY_BE_FUNCTIONS:
            functions[name] = value
            if name == "backoff":
                values[name] = BY_FUNCTION
        else:
            values[name] = check_option(name, value)
    return CheckedOptions(values, functions) if given else NO_OPTIONS


def check_option(name: str, value: object) -> Any:
    return None if value is None and name in _MAY_BE_NONE else _CHECKS[name](value, name)


def _check_backoff(value: object, what: str) -> list[Any]:
    if not isinstance(value, Backoff):
        raise ValueError(
            f"{what} must be Backoff.exponential(...), Backoff.fixed(...) or a function "
            f"of the attempt number, not {value!r}"
        )
    return list(astuple(value))


def _check_rate(value: object, what: str) -> list[float]:
    if not isinstance(value, Rate):
        raise ValueError(f"{what} must be like Rate(100, per=60), not {value!r}")
    return [value.limit, check_seconds(value.per, "per")]


def _check_choice(value: object, what: str, choices: tuple[object, ...]) -> object:
    if value not in choices:
        raise ValueError(f"{what} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


_CHECKS: dict[str, Callable[[object, str], Any]] = {
    "max_attempts": check_count,
    "backoff": _check_backoff,
    "timeout": check_seconds,
    "guarantee": partial(_check_choice, choices=("at-least-once", "at-most-once")),
    "max_stalls": partial(check_count, least=0),
    "delay": partial(check_seconds, zero=True),
    "queue": check_text,
    "inline": partial(_check_choice, choices=(True, False)),
    "priority": partial(check_count, least=0, most=MAX_PRIORITY),
    "concurrency": check_count,
    "rate": _check_rate,
    "concurrency_key": check_text,
    "key_concurrency": check_count,
    "celery_options": check_celery_options,
}
_MAY_BE_FUNCTIONS = {"backoff", "timeout", "queue", "concurrency_key"}
_MAY_BE_NONE = {"timeout", "delay", "queue", "inline", "concurrency", "rate", "concurrency_key"}
