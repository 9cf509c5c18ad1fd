"""What flows and workflows share: a name, an input type, and the settings of their runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypedDict, TypeVar

from celery_tsumugi.codec import restoring, sizes, validation
from celery_tsumugi.codec.hints import has_type
from celery_tsumugi.errors import FlowDefinitionError, InvalidInputError, TsumugiError
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.names import (
    Duration,
    check_count,
    check_name,
    check_seconds,
    check_text,
    suggestion,
)
from celery_tsumugi.model.shape import Shape

I = TypeVar("I")  # noqa: E741
R_co = TypeVar("R_co", covariant=True)


class RunOptions(TypedDict, total=False):
    deadline: Duration | None
    group: str | Callable[[Any], object] | None
    group_concurrency: int
    keep: Duration | None


@contextmanager
def refusing(error: Callable[[str], Exception], place: str = "") -> Iterator[None]:
    """Turns the ``ValueError`` of a check into the error that the caller is promised."""
    try:
        yield
    except TsumugiError:
        raise
    except ValueError as problem:
        raise error(f"{place}: {problem}" if place else str(problem)) from None


def refuse_unknown(place: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise FlowDefinitionError(f"{place}: unknown option {name!r}{suggestion(name, known)}")


class Runnable(ABC, Generic[I, R_co]):
    def __init__(
        self,
        owner: Any,
        name: str,
        *,
        deadline: Duration | None = None,
        group: str | Callable[[Any], object] | None = None,
        group_concurrency: int = 1,
        keep: Duration | None = None,
    ) -> None:
        # The registry that it belongs to.
        self.owner = owner
        with refusing(FlowDefinitionError, f"flow {name!r}"):
            self.name = check_name(name, "its name")
            self.deadline = None if deadline is None else check_seconds(deadline, "deadline")
            self.keep = None if keep is None else check_seconds(keep, "keep", zero=True)
            self.group_concurrency = check_count(group_concurrency, "group_concurrency")
            self._group = group if group is None or callable(group) else check_text(group, "group")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    @abstractmethod
    def input_type(self) -> Any: ...

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def rebuild_result(self, value: Any) -> R_co: ...

    def validate(self, value: object) -> Any:
        if self.input_type is Any:
            return value
        what = f"the input of {self.name!r}"
        value = sizes.check_size(value, self.owner.settings.max_value_size, what)
        return validation.validate(value, self.input_type, what)

    def restore_input(self, value: object) -> Any:
        restored = restoring.restore(value, self.input_type)
        # It was validated at the start, and a validator must not have its effect twice.
        return restored if has_type(restored, self.input_type) else self._validate_stored(restored)

    def _validate_stored(self, value: object) -> Any:
        # What is left of stored data is plain, which a strict model would refuse.
        return validation.validate(
            value, self.input_type, f"the input of {self.name!r}", strict=False
        )

    @property
    def computes_group(self) -> bool:
        return callable(self._group)

    def group_of(self, value: object) -> str | None:
        try:
            group = self._group(value) if callable(self._group) else self._group
        except Exception as error:
            cause = Failure.of(error).summary
            raise InvalidInputError(
                f"the group function of {self.name!r} raised {cause}"
            ) from error
        with refusing(InvalidInputError, self.name):
            return None if group is None else check_text(group, "its group")
