"""Ties a namespace to one broker.

Any worker may fire any timer of its namespace, and sends the node to its own broker. So two
installations that shared a namespace would run each other's nodes.
"""

from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import ConfigurationError, InvalidStateError
from celery_tsumugi.model import keys


def admit(draft: Draft, broker: str) -> None:
    """The first process that writes to the namespace settles its broker."""
    if (settled := draft.data.read(keys.BROKER)) is None:
        draft.data.put(keys.BROKER, broker)
        draft.data.transaction.frees_space = True
    elif settled != broker:
        raise ConfigurationError(
            f"the namespace {draft.settings.namespace!r} of this store belongs to an installation "
            f"whose broker is {settled}, and this process has {broker}. Give each installation a "
            "tsumugi_namespace of its own. If the broker has moved, stop the old workers and run "
            "`celery tsumugi move-broker`."
        )


def move(draft: Draft, broker: str) -> None:
    if draft.data.read(keys.BROKER) not in (None, broker) and (live := workers.live(draft)):
        names = ", ".join(sorted(record.hostname for record in live.values())[:10])
        raise InvalidStateError(
            f"workers still use the old broker: {names}. Stop them first; a killed one counts "
            "until its lease has run out."
        )
    draft.data.put(keys.BROKER, broker)
