"""Finds the context of the caller who starts a run, by making a message that is never sent.

A real message would not do: there may be none yet, and a worker may need the context before it has
left. The *sample* is a call of our own task's ``apply_async``, so it passes every patch, signal and
``amqp`` class. What those add is the caller's, except for what belongs to one message: the time,
the message's own names, and whatever is different in a second sample, which has other arguments.
"""

import json
import logging
import math
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from celery import Celery, uuid
from celery.app.amqp import AMQP
from kombu import Connection, Queue

from celery_tsumugi import compat
from celery_tsumugi.broker import shortcuts
from celery_tsumugi.broker.interception import is_hooked
from celery_tsumugi.broker.isolation import has_own_amqp
from celery_tsumugi.broker.message_format import ADVANCE
from celery_tsumugi.model.celery_options import CELERY_HEADERS

logger = logging.getLogger("celery_tsumugi")

# A header's name, and for one that is a dict, the key of one entry.
Place = tuple[str, ...]
Sample = dict[Place, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Make = Callable[[Celery, str, Arguments], Mapping[str, Any]]

_SAMPLE = "sample"
# It is never opened. The app's own takes as long to make as the sample.
_UNUSED = Connection("memory://")
_QUEUE = Queue(ADVANCE)
_MAX_SIZE = 16_384
_MAX_KNOWN = 1000
# A trace's header names a new span in each message, beside the id that they share.
_LONG_ID = re.compile("[0-9a-fA-F]{16,}")
# Sentry and others keep copies in a header of this name, which Celery's messages lack.
_CELERYS = CELERY_HEADERS - {"headers"}

# The places that two samples have shown to be the caller's. They need no second one again.
_known: set[Place] = set()


class _AnyName(dict[str, Any]):
    """Keyword arguments that have whichever one a handler looks for."""

    def __missing__(self, name: str) -> str:
        return _SAMPLE

    def __contains__(self, name: object) -> bool:
        return True

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


def context_of_caller(app: Celery, *, is_sent: bool, without: Collection[str]) -> dict[str, Any]:
    """Unless the run's messages are sent, no signal fires, as for Celery's eager calls."""
    if not (is_hooked(app) if is_sent else has_own_amqp(app)):
        return {}
    make = _published if is_sent else _created
    found = _sample(app, make, without, ((), {}))
    if not found.keys() <= _known:
        second = _sample(app, make, without, ((_SAMPLE,), _AnyName({_SAMPLE: _SAMPLE})))
        found = {
            place: value
            for place, value in found.items()
            if place in _known or (place in second and _is_shared(value, second[place]))
        }
        if len(_known) < _MAX_KNOWN:
            _known.update(found)
    context: dict[str, Any] = {}
    for (name, *key), value in _bounded(found).items():
        if key:
            context.setdefault(name, {})[key[0]] = value
        else:
            context[name] = value
    return context


def _published(app: Celery, task_id: str, arguments: Arguments) -> Mapping[str, Any]:
    seen: list[Mapping[str, Any]] = []
    # Celery uses no more of a producer and a router than this.
    producer = SimpleNamespace(
        connection=_UNUSED,
        publish=lambda body, headers, **_: seen.append(headers),
    )
    ours = {"producer": producer, "router": SimpleNamespace(route=_route), "add_to_parent": False}
    send = partial(app.tasks[ADVANCE].apply_async, *arguments, task_id=task_id, **ours)
    compat.with_recent_settings(send)
    return seen[0] if seen else {}


def _route(given: Mapping[str, Any], name: str, args: Any, kwargs: Any, *_: Any) -> dict[str, Any]:
    """The headers of the app's own routes are not wanted."""
    options = {**given, "queue": _QUEUE}
    shortcuts.add_defaults(options, kwargs)
    return options


def _created(app: Celery, task_id: str, arguments: Arguments) -> Mapping[str, Any]:
    return dict(app.amqp.create_task_message(task_id, ADVANCE, *arguments).headers)


def _sample(app: Celery, make: Make, without: Collection[str], arguments: Arguments) -> Sample:
    """Gives the values that hooks have added, as JSON, less those that are plainly a message's."""
    task_id, began = uuid(), time.time()
    headers, ended = make(app, task_id, arguments), time.time()
    skipped = _celerys_names(app.amqp).union(without)
    added: Sample = {}
    for name, value in headers.items():
        if name not in skipped:
            is_dict = isinstance(value, Mapping)
            added |= {(name, str(k)): v for k, v in value.items()} if is_dict else {(name,): value}
    sample = {}
    for place, value in added.items():
        with suppress(TypeError, ValueError, RecursionError):
            text = json.dumps(value, default=str, allow_nan=False)
            if task_id not in text and ADVANCE not in text and not _is_between(value, began, ended):
                sample[place] = json.loads(text)
    return sample


@lru_cache(maxsize=1)
def _celerys_names(amqp: AMQP) -> frozenset[str]:
    """With those that a later Celery may add."""
    return frozenset({*_CELERYS, *AMQP.as_task_v2(amqp, _SAMPLE, ADVANCE).headers})


def _is_between(value: Any, began: float, ended: float) -> bool:
    """Whether it is a time in that span. Two samples would not tell, within one second."""
    times = []
    with suppress(TypeError, ValueError, OverflowError):
        times += [float(value) / unit for unit in (1, 1e3, 1e6, 1e9)]
    with suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(str(value))
        times.append(moment.timestamp())
    # It may have been rounded to seconds or to milliseconds.
    whole = range(math.floor(began), math.ceil(ended) + 1)
    return any(began - 0.001 <= each <= ended + 0.001 or each in whole for each in times)


def _is_shared(first: Any, second: Any) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        return first == second or any(each in second for each in _LONG_ID.findall(first))
    return bool(first == second)


def _bounded(sample: Sample) -> Sample:
    """Each message carries the context, so the largest values are left out until it fits."""
    sizes = {place: len(json.dumps([place, value])) for place, value in sample.items()}
    kept, total = dict(sample), sum(sizes.values())
    for place in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if total <= _MAX_SIZE:
            break
        del kept[place]
        total -= sizes[place]
        logger.warning(
            "The run does not keep %r of its caller's context, which may take at most %d bytes. "
            "Put data in the input.",
            ".".join(place),
            _MAX_SIZE,
        )
    return kept
