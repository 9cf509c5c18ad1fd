"""A chain whose tasks profile the way from one to the next, in a pool of one process."""

import sys
from collections import Counter
from inspect import CO_GENERATOR
from pathlib import Path

import celery_tsumugi
from benchmarks import tasks
from celery_tsumugi import Args, Tsumugi
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
noop, hop = tasks.register(app)
tsumugi = Tsumugi(app)

_OURS = str(Path(celery_tsumugi.__file__).parent)
_calls = Counter()


def _count(frame, event, _):
    code = frame.f_code
    # Comprehensions and generators have frames too, but nobody has to look them up.
    is_function = not code.co_name.startswith("<") and not code.co_flags & CO_GENERATOR
    if event == "call" and is_function and code.co_filename.startswith(_OURS):
        _calls[code.co_filename] += 1


@app.task
def counts(_=None):
    sys.setprofile(None)
    since_the_last = _calls.total(), len(_calls)
    _calls.clear()
    sys.setprofile(_count)
    return since_the_last


@tsumugi.flow
def counted(f):
    """The hop to the last node but one is counted, when all caches are warm."""
    nodes = [f.node(0, counts)]
    for number in range(1, 6):
        nodes.append(
            f.node(number, counts, after=nodes[-1:], input=lambda i, d, n=nodes[-1]: Args(d[n]))
        )
    return nodes[-2]
