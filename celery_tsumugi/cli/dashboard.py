"""The `dashboard` command. It imports Django only when it runs, since Django is optional."""

import errno
import signal
from contextlib import suppress

import click

from celery_tsumugi.cli.arguments import load_tsumugi
from celery_tsumugi.cli.exits import Refusal
from celery_tsumugi.cli.output import say


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8765,
    show_default=True,
    help="0 takes a free one.",
)
def dashboard(port: int) -> None:
    """Serve the admin pages on this machine, with no Django project."""
    tsumugi = load_tsumugi()
    # So that its temporary files go with it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from django_tsumugi.dashboard import serve

        with suppress(KeyboardInterrupt):
            serve(tsumugi, port, _announce)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("django", "ninja"):
            raise
        raise Refusal("the dashboard needs Django: install celery-tsumugi[django]") from None
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise
        raise Refusal(f"cannot use port {port}: {error.strerror}; try --port 0") from None


def _announce(address: str) -> None:
    say("Whoever opens this address may start and cancel runs. Ctrl-C stops the dashboard.")
    click.echo(address)
