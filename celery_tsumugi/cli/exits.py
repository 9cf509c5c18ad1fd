"""Turns whatever ends a command into an exit code and a one-line message."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from enum import IntEnum
from traceback import extract_tb

import click

import celery_tsumugi


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    WRONG_CALL = 2
    CANCELLED = 3
    TIMED_OUT = 4
    STORE_UNAVAILABLE = 5
    UNEXPECTED = 6
    # What a shell reports for SIGINT and SIGPIPE.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class Refusal(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.WRONG_CALL) -> None:
        # Late, since it brings in rich and pydantic.
        from celery_tsumugi.cli.output import safe

        super().__init__(safe(" ".join(message.splitlines())))
        self.exit_code = code.value  # type: ignore[misc]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a hint to append to a message about an unknown name."""
    names = sorted(known)
    # A task's name is easily typed without its module.
    whole = [each for each in names if each.endswith(f".{name}")]
    if close := whole or get_close_matches(name, names, n=1):
        return f"; did you mean {close[0]!r}?"
    more = ", ..." if names[20:] else ""
    return f"; known: {', '.join(names[:20])}{more}" if names else ""


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        raise Refusal(_usage_problem(error)) from None
    except (click.ClickException, click.exceptions.Exit):
        raise
    except (KeyboardInterrupt, click.Abort):
        raise click.exceptions.Exit(Exit.INTERRUPTED.value) from None
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise click.exceptions.Exit(Exit.PIPE_CLOSED.value) from None
    except celery_tsumugi.StoreUnavailableError as error:
        raise Refusal(f"the store is unavailable: {error}", Exit.STORE_UNAVAILABLE) from None
    except celery_tsumugi.TsumugiError as error:
        raise Refusal(str(error)) from None
    except Exception as error:
        # Mostly the project's own code: a module's import, or a router.
        place = extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {error} (at {place.filename}:{place.lineno})"
        raise Refusal(message, Exit.UNEXPECTED) from None


def _usage_problem(error: click.UsageError) -> str:
    if isinstance(error, click.NoSuchOption) and error.option_name in ("-A", "--app"):
        return f"{error.option_name} goes before the command: celery -A proj tsumugi ..."
    message = error.format_message()
    if isinstance(error, click.MissingParameter | click.NoSuchOption) and "?" not in message:
        return f"{message} See --help."
    return message
