"""`compat` holds all that is private to Celery and its libraries, and checks that it exists."""

import ast
import importlib
import inspect
import re
import socket
from functools import cache
from pathlib import Path

import pytest
from celery import Celery
from celery.app import autoretry, base, trace
from celery.worker.request import Request

from celery_tsumugi import ConfigurationError, Tsumugi

ROOT = Path(__file__).parents[1]
LIBRARIES = "celery", "kombu", "billiard", "redis"
INTERNAL_MODULES = re.compile(
    r"billiard|kombu\.transport|celery\.(app\.(trace|routes|utils|autoretry)|backends|concurrency)\b"
    r"|celery\.worker\.state|(celery|kombu|redis)\b.*\._"
)
# Those of Python's named tuples.
PUBLIC = {"_asdict", "_fields", "_make", "_replace"}


def private_names_in(text):
    return set(re.findall(r"(?<!\w)(?:_[a-z]\w*|__trace__|__header__)", text)) - PUBLIC


@cache
def private_names():
    folders = (Path(importlib.import_module(name).__file__).parent for name in LIBRARIES)
    return private_names_in("".join(p.read_text() for f in folders for p in f.rglob("*.py")))


def is_theirs(module_name):
    return module_name.partition(".")[0] in LIBRARIES


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def member_names(nodes):
    """What classes define, or use on themselves."""
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from (each.name for each in node.body if isinstance(each, ast.FunctionDef))


def offences(source, namespace):
    nodes = list(ast.walk(ast.parse(source)))
    foreign = private_names() - set(member_names(nodes))
    imported = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if is_theirs(path):
                    imported.add(alias.asname or alias.name)
                    if INTERNAL_MODULES.match(path):
                        yield path
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(owner), name, ast.Store()) if owner in imported:
                yield f"{owner}.{name}"
            case ast.Attribute(attr=name) | ast.Constant(str(name)) if name in foreign:
                yield name
            case ast.Constant(str(text)) if "." in text and INTERNAL_MODULES.match(text):
                yield text
            case ast.ClassDef(name) if name in namespace:
                bases = [c for c in namespace[name].__mro__ if is_theirs(c.__module__)]
                inherited = private_names_in("".join(map(source_of, bases)))
                yield from inherited.intersection(member_names(ast.walk(node)))


def source_of(cls):
    return inspect.getsource(inspect.getmodule(cls))


def test_no_other_module_uses_a_private_name_or_patches_a_library():
    found = {}
    for path in [*ROOT.glob("celery_tsumugi/**/*.py"), *ROOT.glob("django_tsumugi/**/*.py")]:
        name, source = ".".join(path.relative_to(ROOT).with_suffix("").parts), path.read_text()
        if name.startswith("django_tsumugi") and not re.search(r"(from|import) celery\b", source):
            # Its private names are Django's, or those of form fields.
            continue
        # Django's modules cannot be imported without settings, and extend no class of Celery's.
        has_classes = name.startswith("celery_tsumugi") and "django" not in name
        namespace = vars(importlib.import_module(name)) if has_classes else {}
        if names := set(offences(source, namespace)):
            found[name] = names
    assert "_orig_run" in found["celery_tsumugi.compat.tasks"]
    assert "_announce_revoked" in found["celery_tsumugi.compat.requests"]
    assert {m: found[m] for m in found if not m.startswith("celery_tsumugi.compat.")} == {}


@pytest.mark.parametrize(
    ("source", "offence"),
    [
        ("def f(app): return app._tasks", "_tasks"),
        ("def f(task): return getattr(task, '__header__')", "__header__"),
        ("from celery.app.trace import build_tracer", "celery.app.trace.build_tracer"),
        ("from celery import _state", "celery._state"),
        ("from celery import Celery\ndef f(): Celery.send_task = f", "Celery.send_task"),
        ("class Mine(Request):\n def _announce_revoked(self): pass", "_announce_revoked"),
        ("class Mine(Request):\n def f(self): return self._kwargs", "_kwargs"),
    ],
)
def test_each_kind_of_use_is_found(source, offence):
    namespace = {"Request": Request}
    exec(source, namespace)
    assert list(offences(source, namespace)) == [offence]


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "named"),
    [
        (Request, "_announce_revoked", None, "Request._announce_revoked"),
        (trace, "trace_ok_t", None, "trace_ok_t"),
        (autoretry, "add_autoretry_behaviour", lambda task: None, "_orig_run"),
        (base, "pydantic_wrapper", lambda function: None, "task_fun"),
    ],
)
def test_a_celery_that_lacks_something_is_refused_at_once(
    monkeypatch, owner, name, replacement, named
):
    if not hasattr(owner, name):
        pytest.skip(f"this Celery has no {name}")
    if replacement:
        replacement.__module__ = owner.__name__
        monkeypatch.setattr(owner, name, replacement)
    else:
        monkeypatch.delattr(owner, name)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    app = Celery(set_as_current=False)
    with pytest.raises(ConfigurationError, match=f"lacks .*{named}"):
        Tsumugi(app)
    assert not app.finalized
    assert not hasattr(app, "tsumugi")


def test_a_function_that_a_monitoring_agent_has_replaced_is_no_reason_to_refuse(monkeypatch):
    original = trace.trace_task
    monkeypatch.setattr(trace, "trace_task", lambda *args, **kwargs: original(*args, **kwargs))
    app = Celery(set_as_current=False)
    assert Tsumugi(app) is app.tsumugi
