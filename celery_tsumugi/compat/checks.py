"""Refuses a later Celery that lacks one of the private names that this package uses."""

from pkgutil import resolve_name
from typing import Any

from celery import Celery

from celery_tsumugi.compat.functions import is_replaced, names_in
from celery_tsumugi.compat.pools import CANCEL_NAMES
from celery_tsumugi.errors import ConfigurationError

_ATTRIBUTES = (
    "billiard.einfo:ExceptionInfo",
    "billiard.einfo:ExceptionWithTraceback",
    "billiard.pool:Worker",
    "billiard.pool:mem_rss",
    "celery._state:_on_app_finalizers",
    "celery.app.base:Celery._get_backend",
    "celery.app.base:Celery._task_from_fun",
    "celery.app.routes:MapRoute",
    "celery.app.task:Task._get_exec_options",
    "celery.app.trace:LOG_RECEIVED",
    "celery.app.trace:TraceInfo",
    "celery.app.trace:build_tracer",
    "celery.app.trace:trace_ok_t.info",
    "celery.app.trace:trace_ok_t.retstr",
    "celery.app.trace:trace_ok_t.retval",
    "celery.app.utils:HIDDEN_SETTINGS",
    "celery.backends.base:Backend._call_task_errbacks",
    "celery.backends.redis:RedisBackend._create_client",
    "celery.backends.redis:RedisBackend._transport_options",
    "celery.concurrency.asynpool:AsynPool._event_process_exit",
    "celery.concurrency.asynpool:AsynPool.destroy_queues",
    "celery.concurrency.asynpool:AsynPool.process_flush_queues",
    "celery.concurrency.asynpool:ResultHandler._flush_outqueue",
    "celery.concurrency.asynpool:ResultHandler._recv_message",
    "celery.concurrency.prefork:TaskPool",
    "celery.canvas:Signature._merge",
    "celery.canvas:_basemap.apply_async",
    "celery.canvas:_chain.apply_async",
    "celery.canvas:group._freeze_group_tasks",
    "celery.local:PromiseProxy.__evaluated__",
    "celery.local:Proxy._Proxy__args",
    "celery.local:Proxy._Proxy__kwargs",
    "celery.local:Proxy._Proxy__local",
    "celery.local:Proxy._get_current_object",
    "celery.worker.consumer:Consumer.reset_rate_limits",
    "celery.worker.control:Panel.data",
    "celery.worker.control:_find_requests_by_id",
    "celery.worker.request:logger",
    "celery.worker.state:revoked",
    "celery.worker.strategy:logger",
    "celery.worker.consumer:Consumer.update_strategies",
    "celery.worker.request:Request._already_cancelled",
    "celery.worker.request:Request._already_revoked",
    "celery.worker.request:Request._announce_cancelled",
    "celery.worker.request:Request._announce_revoked",
    "celery.worker.state:active_requests",
    "celery.worker.state:all_total_count",
    "celery.worker.state:reserved_requests",
    "celery.worker.state:task_ready",
    "celery.worker.state:total_count",
    "kombu:Connection._info",
    "kombu.transport.redis:Channel._disconnect_pools",
    "kombu.transport.redis:Channel._pool",
    "kombu.transport.redis:Channel.conn_or_acquire",
    "kombu.transport.virtual:Channel._size",
    "kombu.transport.virtual:Channel.exchange_types",
    "kombu.transport.virtual.exchange:STANDARD_EXCHANGE_TYPES",
)
# Names that only instances or closures have, by a function of Celery's whose code uses them.
_MENTIONS = {
    "billiard.pool:Worker.workloop": ["maxtasks", "max_memory_per_child"],
    "celery.app.autoretry:add_autoretry_behaviour": ["_orig_run"],
    "celery.app.base:Celery.tasks.func": ["_tasks"],
    "celery.app.task:Task.apply_async": ["__header__"],
    "celery.app.trace:trace_task": ["__trace__"],
    "celery.concurrency.asynpool:AsynPool.register_with_event_loop": ["_fileno_to_outq"],
    "celery.concurrency.asynpool:ResultHandler.on_stop_not_started": ["fileno_to_outq"],
    "celery.worker.consumer:Consumer.reset_rate_limits": ["task_buckets"],
    "celery.worker.request:Request.args.fget": ["_args"],
    "celery.worker.request:Request.kwargs.fget": ["_kwargs"],
}
_PYDANTIC_MENTIONS = {"celery.app.base:pydantic_wrapper": ["task_fun", "context", "dump_kwargs"]}


def check() -> None:
    """Raises `ConfigurationError` unless the installed libraries have all that we use."""
    missing = [path for path in _ATTRIBUTES if not _exists(path)]
    has_pydantic_tasks = any("pydantic" in names_in(method) for method in vars(Celery).values())
    for path, names in (_MENTIONS | (_PYDANTIC_MENTIONS if has_pydantic_tasks else {})).items():
        if not is_replaced(function := _find(path)):
            missing += [f"{name} in {path}" for name in names if name not in names_in(function)]
    cancels = (_find(f"celery.worker.consumer:Consumer.{name}") for name in CANCEL_NAMES)
    if _find("celery.worker.worker:WorkController.wait_for_soft_shutdown") and not any(cancels):
        missing.append(f"Consumer.{CANCEL_NAMES[0]}")
    if missing:
        raise ConfigurationError(
            f"celery-tsumugi cannot work with the installed Celery, which lacks "
            f"{', '.join(missing)}. Upgrade celery-tsumugi, or install an earlier Celery."
        )


def _exists(path: str) -> bool:
    """An attribute that is None exists too."""
    try:
        resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def _find(path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return None
