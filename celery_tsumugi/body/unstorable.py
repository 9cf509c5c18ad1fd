"""A result that cannot be stored. Its effect has happened, so only a resume may repeat it."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.errors import InvalidInputError

# An attribute, so that the error keeps its class, and a stored step keeps the mark.
_EPOCH = "unstorable_in_epoch"


@contextmanager
def storing_result(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        setattr(error, _EPOCH, attempt.node.run.epoch)
        raise


def is_unstorable_result(attempt: Attempt, error: BaseException | None) -> bool:
    return isinstance(error, InvalidInputError) and (
        getattr(error, _EPOCH, None) == attempt.node.run.epoch
    )
