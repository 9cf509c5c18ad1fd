"""The base class of flows and workflows: a name, an input type, and the options of their runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypedDict, TypeVar

from celery.exceptions import SoftTimeLimitExceeded

from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.codec import foreign, restoring, sizes, validation
from celery_tsumugi.codec.hints import has_type
from celery_tsumugi.codec.recasting import recast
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
from celery_tsumugi.model.tags import check_tags

I = TypeVar("I")  # noqa: E741
R_co = TypeVar("R_co", covariant=True)


class RunOptions(TypedDict, total=False):
    deadline: Duration | None
    group: str | Callable[[Any], object] | None
    group_concurrency: int
    keep: Duration | None
    tags: Mapping[str, object] | Callable[[Any], Mapping[str, object] | None] | None


@contextmanager
def refusing(error: Callable[[str], Exception], place: str = "") -> Iterator[None]:
    """Turns the ``ValueError`` of a check into the error that the caller is promised."""
    try:
        yield
    except TsumugiError:
        raise
    except ValueError as problem:
        raise error(f"{place}: {problem}" if place else str(problem)) from None


@contextmanager
def refusing_for_validators(what: str) -> Iterator[None]:
    """pydantic lets through all that a validator raises but ``ValueError`` and failed asserts."""
    try:
        yield
    except (TsumugiError, SoftTimeLimitExceeded):
        raise
    except Exception as error:
        # Not its message, which may quote a secret.
        problem = f"a validator raised {type(error).__name__}"
        raise validation.refusal(what, [("", problem)]) from error


class Runnable(ABC, Generic[I, R_co]):
    input_type: Any
    # By id, the nodes that callbacks decide.
    declarations: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, owner: Any, name: str, options: Mapping[str, Any]) -> None:
        """``owner`` is the registry that it belongs to."""
        self.owner = owner
        deadline, keep, group = map(options.get, ("deadline", "keep", "group"))
        concurrency = options.get("group_concurrency", 1)
        with refusing(FlowDefinitionError, f"flow {name!r}"):
            self.name = check_name(name, "its name")
            self.deadline = None if deadline is None else check_seconds(deadline, "deadline")
            self.keep = None if keep is None else check_seconds(keep, "keep", zero=True)
            self.group_concurrency = check_count(concurrency, "group_concurrency")
            self._group = group if group is None or callable(group) else check_text(group, "group")
            tags = options.get("tags")
            self._tags = tags if tags is None or callable(tags) else check_tags(tags, "tags")
        self.has_functions = callable(group) or callable(tags)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @staticmethod
    def _refuse_unknown(place: str, given: Iterable[str], known: Collection[str]) -> None:
        for key in given:
            if key not in known:
                hint = suggestion(key, known)
                raise FlowDefinitionError(f"{place}: unknown option {key!r}{hint}")

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def result_hint(self) -> Any:
        """The annotation of its result, as far as it can be told now."""

    @abstractmethod
    def rebuild_result(self, value: Any) -> R_co: ...

    def validate(self, value: object) -> Any:
        if self.input_type is Any:
            return value
        what = f"the input of {self.name!r}"
        with refusing_for_validators(what):
            return self._validate(value, what)

    def _validate(self, value: object, what: str) -> Any:
        value = sizes.check_size(value, self.owner.settings.max_value_size, what)
        try:
            return validation.validate(value, self.input_type, what)
        except InvalidInputError as refusal:
            try:
                resolved = foreign.with_text(value)
            except (RecursionError, TypeError):
                raise refusal from None
            if resolved is value:
                raise
        return validation.validate(resolved, self.input_type, what)

    def restore_input(self, value: object, *, was_accepted: bool = False) -> Any:
        """``was_accepted`` says that this type, or an earlier version of it, has validated it."""
        restored = recast(restoring.restore(value, self.input_type), self.input_type)
        # It was validated at the start, and a validator must not have its effect twice.
        if self.input_type is Any or has_type(restored, self.input_type):
            return restored
        what = f"the input of {self.name!r}"
        return restoring.conform(restored, self.input_type, what, was_accepted=was_accepted)

    def group_of(self, value: object) -> str | None:
        group = self._option("group", self._group, value)
        with refusing(InvalidInputError, self.name):
            return None if group is None else check_text(group, "its group")

    def tags_of(self, value: object) -> dict[str, str] | None:
        tags = self._option("tags", self._tags, value)
        with refusing(InvalidInputError, self.name):
            return None if tags is None else check_tags(tags, "its tags")

    def _option(self, name: str, given: Any, value: object) -> object:
        try:
            return given(value) if callable(given) else given
        except Exception as error:
            cause = Failure.of(error).summary
            raise InvalidInputError(
                f"the {name} function of {self.name!r} raised {cause}"
            ) from error
