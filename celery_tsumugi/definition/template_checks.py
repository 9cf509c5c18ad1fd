"""Checks a node's templates at import, against the annotations of its flow and its tasks.

What an annotation does not tell is left to the run. Each check raises ``ValueError``.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from types import GenericAlias, NoneType
from typing import Any, Union

from celery import Celery
from kombu.utils.imports import symbol_by_name
from pydantic import BaseModel

from celery_tsumugi import compat
from celery_tsumugi.codec import callables, hints
from celery_tsumugi.codec.fan_outs import FanOut
from celery_tsumugi.definition.references import CALL_IT, Part, Source, is_reference, source_of
from celery_tsumugi.definition.registry import as_runnable, is_task
from celery_tsumugi.definition.templates import Template
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.names import suggestion

_SCALARS = str, bytes, int, float, bool


def check(
    app: Celery,
    builder: object,
    root_hint: Callable[[Source], Any],
    target: Any,
    callbacks: Mapping[str, Any],
) -> list[Source]:
    """Checks those of a node's callbacks that are templates, and gives what they refer to."""
    templates = {name: each for name, each in callbacks.items() if isinstance(each, Template)}
    over: Any = templates["over"].value if "over" in templates else None

    def hint_at(source: Source) -> Any:
        if source.root != "item":
            return hint_of(source, root_hint(source))
        return hint_of(source, item_hint(hint_at(source_of(over))) if is_reference(over) else Any)

    # The type of the item comes from `over`.
    for name in sorted(templates, key=lambda name: name != "over"):
        for source in templates[name].sources:
            if source.builder is not builder:
                raise ValueError(f"{name} refers to {source} of another flow; use this flow's own")
            if source.root == "item" and "item" not in templates[name].parameters:
                raise ValueError(f"{name} has no f.item; only a fan-out's input and key have one")
            if source.root != "item" and name == "key":
                raise ValueError(f"key can refer only to f.item, not to {source}")
            hint_at(source)
    if "over" in templates:
        check_items(over)
    if is_reference(over):
        _check_has_items(source_of(over), hint_at(source_of(over)))
    if "input" in templates:
        check_arguments(app, target, templates["input"].value, hint_at)
    elif callbacks.get("input") is None:
        is_fan_out = "over" in callbacks
        gets = "only the item" if is_fan_out else "no arguments, not even the result before it"
        cure = f". Without input=Args(...) it gets {gets}"
        _check_call(app, target, Args(None) if is_fan_out else Args(), cure)
    return [source for template in templates.values() for source in template.sources]


def result_hint(target: Any) -> Any:
    if runnable := as_runnable(target):
        return runnable.result_hint()
    function = compat.task_function(target) if is_task(target) else None
    return callables.return_hint(function.run) if function else Any


def hint_of(source: Source, root: Any) -> Any:
    """Follows the path from the hint of its root."""
    hint = root
    for count, part in enumerate(source.path):
        hint = _hint_of_part(hint, part, source.up_to(count))
    return hint


def item_hint(hint: Any) -> Any:
    kind, arguments = _split(hint)
    is_uniform = len(arguments) == 1 or (kind is tuple and arguments[1:] == (...,))
    is_builtin = getattr(kind, "__module__", "") in ("builtins", "collections.abc")
    return arguments[0] if is_uniform and is_builtin else Any


def list_of(hint: Any) -> Any:
    return GenericAlias(list, (hint,))


def _split(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """A value that may be None is taken for what it is otherwise."""
    kind, arguments = hints.split(hint)
    members = [member for member in arguments if member is not NoneType]
    return _split(members[0]) if kind is Union and len(members) == 1 else (kind, arguments)


def _hint_of_part(hint: Any, part: Part, whole: Source) -> Any:
    kind, arguments = _split(hint)
    if not isinstance(kind, type):
        return Any
    fields = hints.fields_so_far(kind) if hints.has_fields(kind) else None
    if part.is_attribute:
        if kind is dict or hints.is_typed_dict(kind):
            raise ValueError(f"{whole} is a dict, so write {whole}[{part.key!r}]")
        is_method = inspect.isfunction(inspect.getattr_static(kind, part.key, None))
        if is_method and fields is not None and part.key not in fields:
            raise ValueError(f"{whole}{part} is a method; {CALL_IT}")
        if fields is None or _takes_any(kind) or part.key in fields or hasattr(kind, part.key):
            return (fields or {}).get(part.key, Any)
    elif hints.is_typed_dict(kind) and fields and type(part.key) is str:
        if part.key in fields or _takes_any(kind):
            return fields.get(part.key, Any)
    elif fields is not None and not hasattr(kind, "__getitem__"):
        raise ValueError(f"{whole} is a {kind.__name__}, which has no items; write {whole}.<field>")
    elif kind in (dict, Mapping) and len(arguments) == 2:
        return arguments[1]
    elif kind in (list, tuple, Sequence, MutableSequence):
        return hint if type(part.key) is slice and kind is not tuple else _one_item(hint, part)
    else:
        return Any
    close = suggestion(part.key, fields)
    raise ValueError(f"{whole} is a {kind.__name__}, which has no field {part.key!r}{close}")


def _one_item(hint: Any, part: Part) -> Any:
    return Any if type(part.key) is slice else item_hint(hint)


def _takes_any(kind: type) -> bool:
    """Whether it may have more than its fields. A dataclass may set more in its own code."""
    if issubclass(kind, BaseModel):
        has_own = kind.__getattr__ is not BaseModel.__getattr__  # type: ignore[attr-defined]
        return has_own or kind.model_config.get("extra") == "allow"
    extra = getattr(kind, "__pydantic_config__", {}).get("extra")
    return extra == "allow" or hasattr(kind, "__post_init__") or hasattr(kind, "__getattr__")


def check_items(value: Any) -> None:
    if is_reference(value):
        return
    if isinstance(value, Iterator):
        raise ValueError("over is an iterator, which only the first run could use; give a list")
    if isinstance(value, str | bytes | bytearray) or not isinstance(value, Iterable):
        raise ValueError(f"over must be a reference, a list or a function of (i, d), not {value!r}")


def _check_has_items(source: Source, hint: Any) -> None:
    kind = _split(hint)[0]
    if kind is FanOut:
        raise ValueError(f"{source} is only a fan-out's summary; write {source.node_id}.values")
    if kind in _SCALARS:
        raise ValueError(f"over needs items, such as a list, but {source} is a {kind.__name__}")


def check_arguments(app: Celery, target: Any, value: Any, hint_at: Callable[[Source], Any]) -> None:
    """Checks that the task can be called with this ``input``."""
    if runnable := as_runnable(target):
        if type(value) is Args:
            raise ValueError(f"{runnable.name!r} takes its input as it is, without Args(...)")
        return
    if is_reference(value):
        kind = _split(hint_at(source := source_of(value)))[0]
        is_no_dict = hints.has_fields(kind) and not hints.is_typed_dict(kind)
        if is_no_dict or kind in (*_SCALARS, list, tuple, set):
            raise ValueError(f"{source} is not a dict of keyword arguments; write Args({source})")
        return
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        value = Args(**value)
    if not isinstance(value, Args):
        raise ValueError(
            "input must be Args(...), a dict of keyword arguments or a function, "
            f"not a {type(value).__name__}"
        )
    _check_call(app, target, value)


def _check_call(app: Celery, target: Any, value: Args[...], cure: str = "") -> None:
    if as_runnable(target):
        return
    function = compat.task_function(target) if is_task(target) else None
    if function and (_is_strict(app) if function.typing is None else function.typing):
        # A wrapper may add arguments, so only its own parameters count.
        signature = inspect.signature(function.run, follow_wrapped=False)
        try:
            signature.bind(*[None] * function.takes_self, *value.args, **value.kwargs)
        except TypeError as error:
            name = getattr(function.run, "__name__", "the task")
            problem = f"{name}{_shown(signature)} cannot take its input: {error}"
            raise ValueError(problem + cure) from None


def _is_strict(app: Celery) -> bool:
    """``app.Task`` would bind the class, and so read the configuration."""
    typing = getattr(symbol_by_name(app.task_cls), "typing", None)
    return bool(app.strict_typing if typing is None else typing)


def _shown(signature: inspect.Signature) -> str:
    """Without the defaults, which may be secrets."""
    return f"({', '.join(signature.parameters)})"
