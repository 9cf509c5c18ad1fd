"""An error as it is stored: text only, bounded, with no URL passwords."""

import re
from dataclasses import dataclass
from traceback import format_exception
from typing import NamedTuple

MAX_MESSAGE = 4_000
MAX_TRACEBACK = 16_000

_URL_PASSWORD = re.compile(
    r"""
    (://[^\s:/@\[]{0,256}:)                 # the user
    (?!\d{1,5}[/?\#,'])                     # but not a host and its port
    [^\s"<>@]{1,1024}(?:@[^\s"<>/@]{0,256}){0,8}(?=@)
    | ([?&\s]password=)[^\s&"<>']+
    """,
    re.VERBOSE,
)


class Failure(NamedTuple):
    message: str
    type: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        message = message_of(error)
        frames = error.__traceback__
        while frames and frames.tb_next and is_plumbing(frames.tb_frame.f_globals.get("__name__")):
            frames = frames.tb_next
        traceback = "".join(format_exception(type(error), error, frames)) if frames else ""
        return cls(clip(message, MAX_MESSAGE), type(error).__name__, clip(traceback, MAX_TRACEBACK))

    @property
    def summary(self) -> str:
        return f"{self.type}: {self.message}".removesuffix(": ") if self.type else self.message

    @property
    def text(self) -> str:
        return f"{self.summary}\n\n{self.traceback}".rstrip()


@dataclass(frozen=True)
class RunFailure:
    """Why a run fails, as its `on_failure` nodes are told."""

    # None if no node is to blame, as when the last one succeeds after the deadline.
    node: str | None
    # The name of the exception's class. It is empty if nothing was raised, and so is the traceback.
    type: str
    message: str
    traceback: str


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception cannot be printed>"


def is_plumbing(module: object) -> bool:
    """Tells whether the module only leads to the user's code, and is no part of it."""
    return str(module).partition(".")[0] in ("billiard", "celery", "celery_tsumugi", "contextlib")


def mask_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1\2***", text)


def clip(text: str, limit: int) -> str:
    text = mask_passwords(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters cut] {text[-limit // 2 :]}"
