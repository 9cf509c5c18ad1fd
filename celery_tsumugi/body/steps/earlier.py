"""Tells whether an earlier pass of the running workflow has accepted its input."""

from functools import partial

from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.engine.nodes import journal


def has_begun() -> bool:
    attempt = current_attempt.get()
    if attempt is None or attempt.node.is_on_first_pass:
        return False
    node = attempt.node
    if node.has_slept or node.undoing or node.failures:
        return True
    # What ended the earlier attempt may have been a refusal, which a resume must not overturn.
    with attempt.lock:
        return bool(attempt.session.view(partial(journal.steps_page, node=node, first=0)))
