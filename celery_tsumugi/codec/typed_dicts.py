"""Lets pydantic validate a ``typing.TypedDict`` on Python 3.11.

There it takes only those of ``typing_extensions``. So the class is given pydantic's hook for
custom types, which answers with the schema of such a twin. A hook also reaches a class that is
named deep inside another, where we could not put the twin in its place.
"""

import sys
import types
import typing
from typing import Any, Generic, NotRequired, Required

import typing_extensions

from celery_tsumugi.codec import hints

_HOOK = "__get_pydantic_core_schema__"


def prepare(hint: Any) -> None:
    if sys.version_info >= (3, 12):
        return
    for kind in hints.parts_of(hint):
        if typing.is_typeddict(kind) and not hasattr(kind, _HOOK):
            _add_hook(kind)


def _add_hook(kind: Any) -> None:
    twin = _twin_of(kind)

    def schema(source: Any, handler: Any) -> Any:
        arguments = typing.get_args(source)
        return handler.generate_schema(twin[arguments] if arguments else twin)

    setattr(kind, _HOOK, staticmethod(schema))


def _twin_of(kind: Any) -> Any:
    fields = {}
    for name, hint in (kind.__annotations__ | hints.field_hints(kind)).items():
        # Python 3.11 overlooks these marks in an annotation that is a string.
        is_marked = typing.get_origin(hint) in (Required, NotRequired)
        fields[name] = hint if is_marked or name in kind.__required_keys__ else NotRequired[hint]
    namespace = {"__annotations__": fields, "__module__": kind.__module__, "__doc__": kind.__doc__}
    generic: Any = Generic
    parameters = getattr(kind, "__parameters__", ())
    bases = typing_extensions.TypedDict, *([generic[parameters]] if parameters else [])
    twin: Any = types.new_class(kind.__name__, bases, exec_body=lambda body: body.update(namespace))
    if config := getattr(kind, "__pydantic_config__", None):
        twin.__pydantic_config__ = config
    return twin
