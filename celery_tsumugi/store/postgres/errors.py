"""Sorts the errors of PostgreSQL into the three that a store may raise."""

import re

from celery_tsumugi.errors import (
    ConfigurationError,
    StoreRefusedError,
    StoreUnavailableError,
    TsumugiError,
)
from celery_tsumugi.model.failure import mask_passwords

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


def state_of(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def translate(error: Exception) -> TsumugiError:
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
