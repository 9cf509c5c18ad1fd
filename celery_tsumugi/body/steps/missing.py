"""Stands for a value that a replay lacks. Any use raises, so the replay cannot diverge."""

from functools import lru_cache
from typing import Any, NoReturn

from celery_tsumugi.errors import NonRecoverableError


class MissingValue:
    def __init__(self, why: str) -> None:
        self._why = why

    def _refuse(self, *_: object) -> NoReturn:
        raise NonRecoverableError(self._why)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @property  # type: ignore[misc]
    def __class__(self) -> NoReturn:  # type: ignore[override]
        self._refuse()

    __bool__ = __eq__ = __hash__ = __getitem__ = __iter__ = __call__ = _refuse
    __str__ = __repr__ = __format__ = _refuse


class _Printable(MissingValue):
    def __init__(self, why: str, text: str, representation: str) -> None:
        self._why, self._text, self._representation = why, text, representation

    def __str__(self) -> str:  # type: ignore[override]
        return self._text

    def __repr__(self) -> str:  # type: ignore[override]
        return self._representation

    def __format__(self, spec: str) -> str:  # type: ignore[override]
        return self._refuse() if spec else self._text


def printable(why: str, type_name: str, text: str, representation: str) -> MissingValue:
    """It can be printed as the lost value was, since an exception's text may show it."""
    return _printable_called(type_name)(why, text, representation)


@lru_cache(maxsize=256)
def _printable_called(name: str) -> type[_Printable]:
    # pydantic's errors show the name of their input's type.
    return type(name, (_Printable,), {})
