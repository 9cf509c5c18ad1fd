"""What only some versions of Celery and its libraries have."""

import pytest
import sqlalchemy.dialects.postgresql
from celery.app import base, defaults
from celery.worker.request import Request

needs_pydantic_tasks = pytest.mark.skipif(
    not hasattr(base, "pydantic_wrapper"), reason="this Celery has no pydantic=True"
)
HARD_LIMIT_CALLS_HOOKS = "on_failure" in Request.on_timeout.__code__.co_names
POSTGRES_DRIVER = "psycopg" if hasattr(sqlalchemy.dialects.postgresql, "psycopg") else "psycopg2"


def require_settings(*names):
    """Skips the test unless this Celery has them."""
    if missing := set(names) - defaults.SETTING_KEYS:
        pytest.skip(f"this Celery has no {', '.join(missing)}")
