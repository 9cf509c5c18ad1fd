"""``celery tsumugi``. Every `celery` command loads this module, so it imports next to nothing."""

from contextlib import nullcontext
from importlib import import_module
from typing import Any

import click

from celery_tsumugi.cli.exits import Refusal, did_you_mean, one_line_errors

# Each command's module, in the order of the help.
_COMMANDS = {
    "flows": "listing",
    "start": "control",
    "runs": "listing",
    "summary": "listing",
    "show": "viewing",
    "watch": "viewing",
    "cancel": "control",
    "resume": "control",
    "delete": "control",
    "send": "control",
    "post": "control",
    "graph": "viewing",
    "schedules": "listing",
    "pause-schedule": "scheduling",
    "unpause-schedule": "scheduling",
    "backfill": "scheduling",
    "pause": "control",
    "unpause": "control",
    "move-broker": "control",
    "actions": "listing",
    "doctor": "doctor",
    "dashboard": "dashboard",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            module = import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
            command: click.Command = getattr(module, cmd_name.replace("-", "_"))
            return command
        if ctx.resilient_parsing:
            return None
        raise Refusal(f"no command {cmd_name!r}{did_you_mean(cmd_name, _COMMANDS)}")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # With no arguments, click's "error" is the help.
        with one_line_errors() if args else nullcontext():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with one_line_errors():
            return super().invoke(ctx)


@click.group(cls=_LazyGroup)
def tsumugi() -> None:
    """Start, watch and steer flows and workflows."""
