"""What Sentry, OpenTelemetry and structlog add to an app, with none of their own work."""

from celery import signals

SETTINGS = {"task_time_limit": 600, "has_hooks": True}


def add_header(headers, **_):
    headers["request_id"] = "4f1c"


def around(**_):
    pass


_HANDLERS = (
    (signals.before_task_publish, add_header),
    (signals.task_prerun, around),
    (signals.task_postrun, around),
)


def set_up(app):
    """Signals belong to the process, which may have had another app before."""
    for signal, handler in _HANDLERS:
        (signal.connect if app.conf.get("has_hooks") else signal.disconnect)(handler)
