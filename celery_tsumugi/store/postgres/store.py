"""Implements the store on PostgreSQL. A transaction is one call of the function in `functions.sql`.

Nothing depends on a session's state, since a pooler may run each statement in another session.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from importlib.resources import files
from typing import Any, TypeVar
from zlib import crc32

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import dumps, loads
from celery_tsumugi.errors import (
    ConfigurationError,
    StoreRefusedError,
    StoreUnavailableError,
    TsumugiError,
)
from celery_tsumugi.model.failure import mask_passwords
from celery_tsumugi.model.transaction import (
    BAND,
    CLEAR_LIMIT,
    READ_BYTES,
    Cell,
    Exists,
    Like,
    Member,
    Next,
    Range,
    Read,
    Reply,
    Size,
    Transaction,
)
from celery_tsumugi.store import LONGEST_TIMEOUT, OUTAGES
from celery_tsumugi.store.postgres.connections import Connections

T = TypeVar("T")

_SCHEMA = files(__package__).joinpath("schema.sql").read_text(encoding="utf-8")
_FUNCTIONS = files(__package__).joinpath("functions.sql").read_text(encoding="utf-8")
_TRANSACT = "SELECT tsumugi_transact_1(%s::jsonb)"

# Passes on only the reads that begin within so many bytes. It is no function, because the role
# may no longer create one. `octet_length` does not fetch the value.
_READ_SOME = """
WITH given AS MATERIALIZED (SELECT %s::jsonb AS plan), sized AS (
    SELECT question, place, sum((
        SELECT octet_length(value) FROM tsumugi_cells
        WHERE question ->> 0 = 'cell' AND key = question ->> 1 AND field = question ->> 2
    )) OVER (ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS earlier
    FROM given, jsonb_array_elements(plan -> 'reads') WITH ORDINALITY AS reads (question, place)
)
SELECT tsumugi_transact_1(jsonb_set(plan, '{reads}', (
    SELECT jsonb_agg(question ORDER BY place) FROM sized WHERE coalesce(earlier, 0) < %s
))) FROM given"""

# The last column is true if the role to assume does not own the tables, and the login may use them.
_INSPECT = """
SELECT current_setting('server_encoding'), current_setting('transaction_isolation'),
    quote_ident(%s::text), EXISTS (
        SELECT FROM pg_class WHERE oid = to_regclass('tsumugi_cells')
        AND pg_get_userbyid(relowner) <> %s::text
        AND has_table_privilege(session_user, oid, 'INSERT'))"""

# The functions are those of release 0.1.0, and we may replace both where they stand.
_MAY_UPGRADE = """
SELECT count(*) = 2 FROM pg_proc JOIN pg_namespace AS place ON place.oid = pronamespace
WHERE proname IN ('tsumugi_transact_1', 'tsumugi_read_1') AND nspname = current_schema()
    AND strpos(prosrc, '#members') = 0 AND pg_has_role(proowner, 'USAGE')
    AND has_schema_privilege(place.oid, 'CREATE') AND has_language_privilege(prolang, 'USAGE')
    AND current_setting('transaction_read_only') = 'off'"""

_MORE_TIME = f"SET LOCAL statement_timeout = '{LONGEST_TIMEOUT}s'; "

# PostgreSQL's lock table is small, so keys share locks.
_LOCKS = 1024
_MOST_READS = 1000
NOT_INSTALLED = {"42883", "42P01"}
CANCELLED = "57014"
READ_ONLY = "25006"

_CURES = {
    "42501": "The role needs CREATE on the schema once, and after that full access to the tables "
    "tsumugi_cells and tsumugi_members.",
    "3F000": "Set search_path to a schema that exists, and that the role may use.",
    "P0001": "Inside a TestCase, Django's isolation_level must be that too.",
}
# Not supported, authorization, database, schema, and objects that are not as we made them.
_CONFIGURATION_CLASSES = {"0A", "28", "3D", "3F", "42"}
# Data, and the limits of the program.
_PERMANENT_CLASSES = {"22", "54"}
# A refusal to connect comes with no code.
_REFUSED_LOGIN = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|no such (user|data)"
    r"|permission denied for|not permitted to log in|unsupported startup parameter"
    r"|invalid (connection option|\w+ value|value for)|unrecognized configuration"
    r"|conversion between"
)


class PostgresStore:
    def __init__(
        self, driver: Any, connections: Connections, prefix: str, role: str | None = None
    ) -> None:
        """``role`` is assumed for each transaction."""
        self._driver = driver
        self._connections = connections
        connections.prepare(_TRANSACT)
        self._prefix = prefix
        self._role = role
        # The statements that each of ours needs before it. None until the database is inspected.
        self._preamble: str | None = None
        # How much of a full read the server is thought to manage within its `statement_timeout`.
        self._share = 1.0

    def transact(self, transaction: Transaction) -> Reply:
        if transaction.may_cut and len(transaction.reads) > 1:
            answer = self._translating_errors(self._read_some, transaction)
        else:
            plan = self._plan(transaction, transaction.reads)
            answer = self._translating_errors(self._call_whole, plan)
        committed, now, values, totals = loads(answer)
        asked: Iterable[Read] = transaction.reads if committed else transaction.guards
        return Reply(committed, now, list(map(_decode_read, asked, values)), totals)

    def listen(self, channel: str) -> AbstractContextManager[Callable[[float], object]]:
        return self._connections.listen(self._channel(channel))

    def describe(self) -> tuple[str, dict[str, str | None]]:
        names = "fsync", "synchronous_commit"
        return "PostgreSQL", {name: self._translating_errors(self._setting, name) for name in names}

    def close(self) -> None:
        self._connections.release()

    def _plan(self, transaction: Transaction, reads: list[Read]) -> str:
        return dumps(
            {
                "locks": self._locks(transaction),
                "guards": list(map(self._encode_read, transaction.guards)),
                "expected": list(transaction.guards.values()),
                "writes": list(self._writes(transaction)),
                "reads": list(map(self._encode_read, reads)),
            }
        )

    def _read_some(self, transaction: Transaction) -> str:
        """Reads less after each `statement_timeout`, and slowly more again after a success."""
        share = self._share
        while len(reads := transaction.reads[: max(1, int(_MOST_READS * share))]) > 1:
            try:
                answer = self._call(
                    _READ_SOME, self._plan(transaction, reads), int(READ_BYTES * share)
                )
                break
            except self._driver.Error as error:
                if state_of(error) != CANCELLED:
                    raise
            share /= 4
        else:
            answer = self._call_whole(self._plan(transaction, reads))
        self._share = min(1.0, max(share, 1 / _MOST_READS) * 1.05)
        return answer

    def _call_whole(self, plan: str) -> str:
        """What cannot be split gets more time, or a `statement_timeout` would stop it for ever."""
        try:
            return self._call(_TRANSACT, plan)
        except self._driver.Error as error:
            if state_of(error) != CANCELLED:
                raise
        return self._call(_MORE_TIME + _TRANSACT, plan)

    def _call(self, statement: str, *parameters: object) -> str:
        if (preamble := self._preamble) is None:
            preamble = self._inspect()
            # The old functions give the same answers, only more slowly for large sets.
            if self._execute(preamble, _MAY_UPGRADE)[0]:
                self._execute(preamble + _MORE_TIME, _FUNCTIONS)
            self._preamble = preamble
        try:
            return str(self._execute(preamble, statement, *parameters)[0])
        except self._driver.Error as error:
            if state_of(error) not in NOT_INSTALLED:
                raise
        self._execute(preamble + _MORE_TIME, _SCHEMA + _FUNCTIONS)
        return str(self._execute(preamble, statement, *parameters)[0])

    def _inspect(self) -> str:
        """Refuses a database that cannot serve, and gives the preamble for one that can."""
        encoding, isolation, role, has_other_owner = self._execute(
            "", _INSPECT, self._role, self._role
        )
        # SQL_ASCII converts nothing, so UTF-8 passes through it.
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise ConfigurationError(
                f"the store's database has the encoding {encoding}, which cannot hold all text. "
                "Point tsumugi_store_url at one that was created with ENCODING 'UTF8'."
            )
        preamble = ""
        if isolation != "read committed":
            # The guards must see what was committed while we waited for the locks.
            preamble += "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
        # Release 0.1.0 made its tables as the login, and the assumed role may not see them.
        if role and not has_other_owner:
            preamble += f"SET LOCAL ROLE {role}; "
        return preamble

    def _execute(self, preamble: str, statement: str, *parameters: object) -> Any:
        """Sends the preamble and the statement in one message, which makes them one transaction."""
        escaped = preamble.replace("%", "%%") if parameters else preamble
        return self._connections.execute(escaped + statement, *parameters)

    def _setting(self, name: str) -> str:
        return str(self._execute("", "SELECT current_setting(%s)", name)[0])

    def _translating_errors(self, call: Callable[[T], str], argument: T) -> str:
        try:
            try:
                return call(argument)
            except self._driver.Error as error:
                if state_of(error) == READ_ONLY:
                    self._refuse_read_only()
                raise translate(error) from error
        except OUTAGES:
            # The other connections lead to the same dead or demoted server, or have the same
            # settings. Whatever answers next may be set up differently.
            self._connections.release()
            self._preamble = None
            raise

    def _refuse_read_only(self) -> None:
        """Tells a read-only setting from a standby, which is only an outage during a failover."""
        with suppress(self._driver.Error, StoreUnavailableError):
            if self._setting("default_transaction_read_only") == "on":
                raise ConfigurationError(
                    "PostgreSQL takes no writes, since default_transaction_read_only is on. "
                    "Turn it off for the store's role and database."
                )

    def _channel(self, channel: str) -> str:
        return f"tsumugi_{digest(self._prefix + channel)}"

    def _locks(self, transaction: Transaction) -> list[tuple[int, bool]]:
        """Sorted ``(lock, exclusive)`` pairs. Absent things are locked like present ones.

        Cells are locked by key. A set's writers share its lock and lock their members, so
        that only what depends on the whole set has to have it alone.
        """
        if not transaction.writes:
            return []
        shared: set[str] = set()
        alone = {key for key, _ in (*transaction.cells, *transaction.counters)}
        alone.update(transaction.clears)
        for guard in transaction.guards:
            (alone if type(guard) is Size else shared).add(guard.key)
            if type(guard) is Member:
                shared.add(guard.key + guard.name)
        alarms = [(add.alarm, 0.0) for add in transaction.counters.values() if add.alarm]
        for member, score in (*transaction.members.items(), *alarms):
            (alone if type(score) is Next else shared).add(member.key)
            alone.add(member.key + member.name)
        locks = dict.fromkeys(map(self._lock_of, shared), False)
        locks.update(dict.fromkeys(map(self._lock_of, alone), True))
        return sorted(locks.items())

    def _lock_of(self, name: str) -> int:
        return crc32((self._prefix + name).encode()) % _LOCKS

    def _member(self, member: Member) -> tuple[str, str, str]:
        name = member.name
        return self._prefix + member.key, name if len(name) <= 200 else digest(name), name

    def _encode_read(self, read: Read) -> tuple[Any, ...]:
        key = self._prefix + read.key
        match read:
            case Cell():
                return "cell", key, read.field
            case Member():
                return "member", *self._member(read)
            case Size():
                return "size", key, read.least, read.most
            case Exists():
                return "exists", key
            case Range():
                order = "descending" if read.descending else "ascending"
                return order, key, read.limit, repr(read.after), repr(read.until)

    def _writes(self, transaction: Transaction) -> Iterator[tuple[Any, ...]]:
        prefix = self._prefix
        for key in transaction.clears:
            yield "clear", prefix + key, CLEAR_LIMIT
        for cell, text in transaction.cells.items():
            yield "delete" if text is None else "put", prefix + cell.key, cell.field, text
        for member, score in transaction.members.items():
            if isinstance(score, Next):
                yield "next", *self._member(member), score.base, score.base + BAND - 1
            elif isinstance(score, Like):
                yield "like", *self._member(member), prefix + score.key
            else:
                yield "remove" if score is None else "score", *self._member(member), score
        for cell, add in transaction.counters.items():
            yield "add", prefix + cell.key, cell.field, add.amount, add.start
            if add.alarm:
                yield "alarm", *self._member(add.alarm), add.alarm_at
        for channel in transaction.notify:
            yield "notify", self._channel(channel)


def _decode_read(read: Read, value: Any) -> Any:
    return list(map(tuple, value)) if isinstance(read, Range) else value


def state_of(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def translate(error: Exception) -> TsumugiError:
    """Sorts it into one of the three errors that a store may raise."""
    state = state_of(error)
    # Later lines may quote the users' values.
    text = "PostgreSQL: " + mask_passwords(str(error).partition("\n")[0])
    if state in _CURES:
        return ConfigurationError(f"{text}. {_CURES[state]}")
    if state[:2] in _CONFIGURATION_CLASSES or (not state and _REFUSED_LOGIN.search(text)):
        return ConfigurationError(f"{text}. Check the settings of the store's database.")
    if state[:2] in _PERMANENT_CLASSES or "invalid memory alloc" in text or "NUL" in text:
        return StoreRefusedError(f"{text}. It cannot take this change.")
    return StoreUnavailableError(text)
