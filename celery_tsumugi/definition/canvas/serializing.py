"""Stores the arguments and results of a canvas as the app's serializer writes them.

So a task gets exactly what it would from Celery's message: lists for tuples under JSON, and its own
objects under a custom serializer. Nothing is ever pickled. For an app that pickles, the codec
stores what it can give back unchanged.
"""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Any

from celery import Celery
from celery.utils.serialization import ensure_serializable, get_pickleable_exception
from kombu import serialization
from kombu.exceptions import EncodeError, KombuError
from kombu.utils import json as kombu_json
from kombu.utils.encoding import ensure_bytes

from celery_tsumugi.codec import values
from celery_tsumugi.codec.sizes import too_large
from celery_tsumugi.errors import InvalidInputError, UnstorableValueError
from celery_tsumugi.model.canvas import JSON, OTHER, UNSTORABLE, Tree
from celery_tsumugi.model.failure import Failure

_JSON_TYPE, _PICKLE_TYPE = "application/json", "application/x-python-serialize"
_MAX_EXCEPTION = 2**20


def is_pickle(serializer: str | None) -> bool:
    return bool(serialization.registry.name_to_type.get(serializer) == _PICKLE_TYPE)


def dumps(value: object, serializer: str, limit: int, what: str) -> str:
    """Raises kombu's `EncodeError` where Celery would."""
    if is_pickle(serializer):
        return _without_pickle(value, limit, what)
    content_type, encoding, data = serialization.dumps(value, serializer)
    if content_type == _JSON_TYPE and isinstance(data, str):
        text = JSON + data
    else:
        text = f"{OTHER}{content_type} {encoding} {b64encode(ensure_bytes(data)).decode()}"
    if len(text) > limit:
        raise too_large(what, limit, len(text))
    return text


def _without_pickle(value: object, limit: int, what: str) -> str:
    text = values.encode(value, limit, what)
    if '"$":["object"' in text or '"$":["enum"' in text:
        raise UnstorableValueError(
            f"{what} cannot be stored: only pickle could bring back its objects, and a run never "
            "stores a pickle. Pass plain data, or give the task another serializer."
        )
    return text


def loads(app: Celery, tree: Tree) -> Any:
    """Raises `EncodeError` for a result that the serializer had refused."""
    if isinstance(tree, list):
        return [loads(app, each) for each in tree]
    if tree and tree[0] == JSON:
        return serialization.loads(tree[1:], _JSON_TYPE, "utf-8")
    if tree and tree[0] == OTHER:
        content_type, encoding, data = tree[1:].rsplit(" ", 2)
        accepted = serialization.prepare_accept_content(app.conf.accept_content) - {_PICKLE_TYPE}
        return serialization.loads(b64decode(data), content_type, encoding, accept=accepted)
    if tree and tree[0] == UNSTORABLE:
        raise EncodeError(tree[1:])
    return values.decode(tree)


def result(app: Celery, tree: Tree, *, strict: bool) -> Any:
    """A result that could not be stored is None. Unless ``strict``, so is one we cannot read."""
    if isinstance(tree, list):
        return [result(app, each, strict=strict) for each in tree]
    try:
        return None if tree and tree[0] == UNSTORABLE else loads(app, tree)
    except KombuError as error:
        if strict:
            raise InvalidInputError(f"a canvas's result cannot be read here: {error}") from error
        return None


def encode_exception(error: BaseException) -> str:
    """Gives what Celery's backends store, as JSON."""
    error = get_pickleable_exception(error)
    names = {"exc_type": type(error).__qualname__, "exc_module": type(error).__module__}
    message = ensure_serializable(error.args, kombu_json.dumps)
    text: str = kombu_json.dumps({**names, "exc_message": message})
    if len(text) > _MAX_EXCEPTION:
        text = kombu_json.dumps({**names, "exc_message": [Failure.of(error).message]})
    return text


@dataclass(slots=True)
class Payload:
    """What a task of a canvas stores. Empty fields are left out."""

    # Serialized: its own arguments, and its `link`, `link_error` and `header_error` signatures.
    arguments: str
    callbacks: str | None = None
    # The result ids of the next step, which Celery lists as this task's children.
    children: list[Any] | None = None
    # How many further steps its chain has, up to a bound; and whether it is a chain's last.
    following: int = 0
    ends_chain: bool = False
    in_header: bool = False
    # The pages of the plan that hold what it has added to its chord, before each `retry()`.
    added: list[str] | None = None
    # What it had made of `request.chain` by its last `retry()`: its own steps, serialized, and
    # whether it had dropped the later ones.
    own_steps: str | None = None
    halts: bool = False

    def dump(self) -> str:
        fields = (getattr(self, name) for name in self.__slots__)
        return values.dumps({n: v for n, v in zip(self.__slots__, fields, strict=True) if v})

    @classmethod
    def parse(cls, payload: str) -> "Payload":
        return cls(**values.loads(payload.partition("\n")[0]))


def arguments(app: Celery, payload: str) -> tuple[list[Any], dict[str, Any]]:
    """``payload`` has the previous step's value on a second line, if the task takes that."""
    args, kwargs = loads(app, Payload.parse(payload).arguments)
    previous = payload.partition("\n")[2]
    return [*([loads(app, values.loads(previous))] if previous else []), *args], dict(kwargs)


def shown_arguments(app: Celery, payload: str) -> tuple[list[Any], dict[str, Any]]:
    """A status must open in any process, even one that lacks the serializer."""
    try:
        return arguments(app, payload)
    except KombuError as error:
        return [f"({error})"], {}
