"""What only some versions of Celery and its libraries have."""

import pytest
import sqlalchemy.dialects.postgresql
from celery.app import base, defaults
from celery.concurrency import gevent

needs_pydantic_tasks = pytest.mark.skipif(
    not hasattr(base, "pydantic_wrapper"), reason="this Celery has no pydantic=True"
)
POSTGRES_DRIVER = "psycopg" if hasattr(sqlalchemy.dialects.postgresql, "psycopg") else "psycopg2"


def require_settings(*names):
    """Skips the test unless this Celery has them."""
    if missing := set(names) - defaults.SETTING_KEYS:
        pytest.skip(f"this Celery has no {', '.join(missing)}")


def gevent_terminates():
    return "terminate_job" in vars(gevent.TaskPool)
