"""Copies a store and a broker to text files, and back.

A dump is a folder of files with one JSON value on each line. Loading moves every time in it, so
that it always seems to have been taken an hour ago.
"""

import base64
import json
import re
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from queue import Empty

import psycopg

from celery_tsumugi.plain import plain
from tests.support.cluster import Cluster
from tests.support.servers import Postgres, Redis

KINDS = ("redis", "postgres", "sqlite")
QUEUES = ("main", "left", "right", "idle", "wide")
FOLDER = Path(__file__).resolve().parent / "0.1.0"

_AGE = 3600
_YEAR = 365 * 86400
_TABLES = ("tsumugi_cells", "tsumugi_members")
_CHILDREN_LISTED = 4


class RedisStore:
    def __init__(self, stack, folder):
        server = stack.enter_context(Redis())
        self.client, self.backend, self.broker = server.client, server.url, server.url

    def schema(self):
        return ""

    def rows(self):
        for key in sorted(self.client.keys("tsumugi:*")):
            if self.client.type(key) == "hash":
                yield from (["hash", key, *c] for c in sorted(self.client.hgetall(key).items()))
            else:
                members = self.client.zrange(key, 0, -1, withscores=True)
                yield from (["zset", key, *member] for member in members)

    def restore(self, schema, rows):
        with self.client.pipeline() as pipeline:
            for kind, key, name, value in rows:
                if kind == "hash":
                    pipeline.hset(key, name, value)
                else:
                    pipeline.zadd(key, {name: value})
            pipeline.execute()


class SQLStore:
    def rows(self):
        with closing(self.connect()) as connection:
            for table in _TABLES:
                found = connection.execute(f"SELECT * FROM {table} ORDER BY 1, 2")
                yield from ([table, *row] for row in found)

    def restore(self, schema, rows):
        with closing(self.connect()) as connection:
            self.run_script(connection, schema)
            for table, *row in rows:
                marks = ", ".join([self.placeholder] * len(row))
                connection.execute(f"INSERT INTO {table} VALUES ({marks})", row)
            connection.commit()


class PostgresStore(SQLStore):
    placeholder = "%s"
    run_script = staticmethod(psycopg.Connection.execute)

    def __init__(self, stack, folder):
        self.server = stack.enter_context(Postgres("-c", "fsync=off"))
        self.backend = "db+" + self.server.dsn().replace("postgresql:", "postgresql+psycopg:")
        self.broker = stack.enter_context(Redis()).url

    def connect(self):
        return psycopg.connect(self.server.dsn())

    def schema(self):
        options = ["--schema-only", "--no-owner", "--exclude-table=*task*"]
        command = [self.server.programs / "pg_dump", *options, self.server.dsn()]
        text = subprocess.check_output(command, text=True)
        # The rest is settings and comments, which depend on the server's version.
        statements = r"^CREATE FUNCTION .*?\$\$;$|^(?:CREATE TABLE|CREATE INDEX|ALTER TABLE) .*?;$"
        return "\n\n".join(re.findall(statements, text, re.DOTALL | re.MULTILINE)) + "\n"


class SQLiteStore(SQLStore):
    placeholder = "?"
    run_script = staticmethod(sqlite3.Connection.executescript)

    def __init__(self, stack, folder):
        self.path = Path(folder) / "store.sqlite"
        self.backend = f"db+sqlite:///{self.path}"
        self.broker = f"sqla+sqlite:///{folder}/broker.sqlite"

    def connect(self):
        return sqlite3.connect(self.path)

    def schema(self):
        query = "SELECT sql FROM sqlite_master WHERE name LIKE 'tsumugi%'"
        with closing(self.connect()) as connection:
            return "".join(f"{statement};\n" for (statement,) in connection.execute(query))


@contextmanager
def installation(kind, folder, **settings):
    """Gives an empty store on servers of its own, and a cluster with the names that dumps have."""
    kinds = {"redis": RedisStore, "postgres": PostgresStore, "sqlite": SQLiteStore}
    names = {"tsumugi_namespace": "default", "task_default_queue": "main"}
    with ExitStack() as stack:
        store = kinds[kind](stack, folder)
        urls = store.broker, store.backend
        with Cluster("tests.upgrade.app", folder, *urls, **names, **settings) as cluster:
            yield store, cluster


def take_messages(app, queue):
    """Empties the queue. The bodies are decoded, since they hold records with times."""
    with app.connection_for_write() as connection, suppress(Empty):
        while True:
            message = connection.default_channel._get(queue)
            yield [queue, message | {"body": base64.b64decode(message["body"]).decode()}]


def put_messages(app, messages):
    with app.connection_for_write() as connection:
        for queue, message in messages:
            body = base64.b64encode(message["body"].encode()).decode()
            connection.default_channel._put(queue, message | {"body": body})


def statuses(cluster):
    """What users can read, by name. Times are cut to seconds, which moving them cannot round."""
    tsumugi = cluster.tsumugi
    found = {"paused": tsumugi.paused(), "order": [s.id for s in tsumugi.runs(limit=1000)]}
    found |= {f"limit {limit.name}": limit for limit in tsumugi.limits()}
    found |= {f"schedule {schedule.id}": schedule for schedule in cluster.tick.schedules()}
    for run in map(tsumugi.run, found["order"]):
        found[f"run {run.id}"] = run.status()
        parents = [None]
        while parents:
            parent = parents.pop()
            for node in run.children(parent, limit=_CHILDREN_LISTED if parent else 100):
                found[f"node {run.id} {node.id}"] = run.node(node.id)
                parents += [node.id] if node.children else []
    return json.loads(re.sub(r"(\d\d:\d\d:\d\d)\.\d+", r"\1", json.dumps(plain(found))))


def save(kind, store, messages, recorded, scrub):
    folder = FOLDER / kind
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "taken-at.txt").write_text(f"{time.time():.0f}\n")
    if schema := store.schema():
        (folder / "schema.sql").write_text(schema)
    files = {"store": store.rows(), "messages": messages, "statuses": recorded.items()}
    for name, lines in files.items():
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        (folder / f"{name}.jsonl").write_text(scrub(text))


def load(kind, store, app):
    """Gives the statuses as 0.1.0 read them."""
    folder = FOLDER / kind
    taken_at = int((folder / "taken-at.txt").read_text())
    shift = int(time.time()) - _AGE - taken_at

    def read(name):
        lines = (folder / f"{name}.jsonl").read_text().splitlines()
        return [_moved(json.loads(line), taken_at, shift) for line in lines]

    schema = folder / "schema.sql"
    store.restore(schema.read_text() if schema.exists() else "", read("store"))
    put_messages(app, read("messages"))
    return dict(read("statuses"))


def _moved(value, taken_at, shift):
    """A time is whatever lies within a year of the dump's, as a number or as a date."""

    def number(seconds):
        return seconds + shift if abs(seconds - taken_at) < _YEAR else seconds

    def date(match):
        moment = datetime.fromisoformat(match[0]).replace(tzinfo=UTC)
        moved = datetime(1970, 1, 1) + timedelta(seconds=number(moment.timestamp()))
        return moved.isoformat(match[1])

    match value:
        case float():
            return number(value)
        case str():
            text = re.sub(r"(?<![\w.])\d{10}(?!\w)", lambda m: f"{number(int(m[0])):010}", value)
            return re.sub(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d:\d\d", date, text)
        case list():
            return [_moved(item, taken_at, shift) for item in value]
        case dict():
            return {key: _moved(item, taken_at, shift) for key, item in value.items()}
    return value
