"""Makes a canvas from its source. Each call makes a new one, since sending changes a canvas."""

import uuid
from dataclasses import dataclass

import celery
from kombu.utils import json


@dataclass
class Call:
    canvas: celery.Signature
    args: tuple
    kwargs: dict
    options: dict
    # The ids that the caller knows beforehand, with their names.
    known_ids: dict


def build(c, source, trial):
    """It may turn on `task_allow_error_cb_on_chord_header`, which the caller turns off."""
    words = Words(c, trial)
    names = {name: getattr(words, name) for name in vars(Words) if not name.startswith("_")}
    built = eval(source, names)
    return built if isinstance(built, Call) else words.call(built)


class Words:
    def __init__(self, c, trial):
        self.c = c
        self.trial = trial
        self.known_ids = {}

    def call(self, canvas, *args, **options):
        kwargs = {"extra": options.pop("extra")} if "extra" in options else {}
        return Call(canvas, args, kwargs, options, self.known_ids)

    def header_errbacks(self):
        self.c.app.conf.task_allow_error_cb_on_chord_header = True
        return True

    def new_id(self):
        task_id = str(uuid.uuid4())
        self.known_ids[task_id] = "given"
        return task_id

    def s(self, label, *args, **plan):
        kwargs = {"extra": plan.pop("extra")} if "extra" in plan else {}
        return self.c.work.s(*args, trial=self.trial, label=label, plan=plan, **kwargs)

    def si(self, label, *args, **plan):
        return self.s(label, *args, **plan).set(immutable=True)

    def sent(self, label, immutable=False):
        return self.c.sent_errback.s(trial=self.trial, label=label).set(immutable=immutable)

    def called(self, label, immutable=False):
        return self.c.called_errback.s(trial=self.trial, label=label).set(immutable=immutable)

    def chain(self, *steps):
        return celery.chain(*steps)

    def group(self, members):
        return celery.group(members)

    def chord(self, header, body):
        return celery.chord(header, body)

    def xmap(self, labels):
        return self.c.map_item.map(self._items(labels))

    def starmap(self, labels):
        return self.c.star_item.starmap(self._items(labels))

    def chunks(self, labels, size):
        return self.c.star_item.chunks(self._items(labels), size)

    def _items(self, labels):
        return [(self.trial, label, label.startswith("x")) for label in labels]

    def linked(self, canvas, link):
        canvas.link(link)
        return canvas

    def guarded(self, canvas, errback):
        canvas.link_error(errback)
        return canvas

    def stamped(self, canvas, **stamps):
        canvas.stamp(**stamps)
        return canvas

    def rebuilt(self, canvas):
        return self.c.app.signature(json.loads(json.dumps(canvas)))

    def frozen(self, canvas):
        self.known_ids[canvas.freeze().id] = "frozen"
        return canvas
