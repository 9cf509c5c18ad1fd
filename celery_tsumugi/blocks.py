"""A ``contextmanager`` for the ``with`` blocks that users' exceptions pass through.

The standard one assigns ``error.__traceback__`` on the way out. A frozen dataclass or ``attrs``
class refuses that, and the refusal would then be raised in place of the user's error.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import wraps
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def contextmanager(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    @wraps(function)
    def begin(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _Block(function(*args, **kwargs))

    return begin


class _Block(AbstractContextManager[Any]):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __enter__(self) -> Any:
        return next(self._generator)

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> bool:
        if error is None:
            next(self._generator, None)
            return False
        try:
            self._generator.throw(error)
        except StopIteration:
            return True
        except BaseException as raised:
            # Python turns a `StopIteration` that leaves a generator into a `RuntimeError`.
            is_converted = isinstance(error, StopIteration) and type(raised) is RuntimeError
            if raised is not error and not (is_converted and raised.__cause__ is error):
                raise
        error.with_traceback(frames)
        return False
