"""Random canvases as plain data, and a model of the values that flow through them.

A canvas is a list of steps, each a `Part` or a `Group`. A part's value follows from its name and
its arguments, so the model holds whatever fails or is repeated on the way.
"""

from dataclasses import dataclass, field
from hashlib import blake2b
from random import Random

# With `max_attempts`. The first is a plain task, and so at-most-once.
PARTS = {"part": 1, "sturdy": 2}
_ACTS = ["return"] * 12 + ["replace"] * 4 + ["retry", "requeue", "progress", "progress"]


@dataclass
class Part:
    name: str
    task: str
    act: str
    immutable: bool = False
    countdown: float = 0
    # Whether Celery calls it in the failing process, or sends it as a task.
    errback: str | None = None
    link: list | None = None
    replacement: list | None = None
    added: list = field(default_factory=list)


@dataclass
class Group:
    members: list


def value_of(name, given):
    return f"{name}={blake2b(repr(list(given)).encode(), digest_size=3).hexdigest()}"


class Canvases:
    """``whole`` are signatures by their names. ``bare`` are parts that run as plain nodes."""

    def __init__(self, seed):
        self._random = rng = Random(f"canvases {seed}")
        self.parts = {}
        self._cut_rate = rng.choice([0, 0, 0.1])
        self.whole, self.bare, self.canvas_of = {}, {}, {}
        for number, size in enumerate([rng.choice([8, 16]), 5, 2]):
            self._left = size
            self.whole[f"canvas{number}"] = self._steps()
            self.canvas_of = dict.fromkeys(self.parts, f"canvas{number}") | self.canvas_of
        for number in range(2):
            self._left = 3
            acts = ["ignore", "halt", "replace", "replace", "progress", "progress", "requeue"]
            self.bare[f"bare{number}"] = self._part(act=rng.choice(acts))

    def _steps(self, in_header=False, takes_value=False, depth=0):
        rng = self._random
        count = rng.choice([1, 2, 2, 3, 7]) if self._left > 0 else 1
        steps = []
        for position in range(count):
            is_last = position == count - 1 or self._left <= 1
            # Celery 5.7 cannot send some chords that are nested three deep.
            if self._left > 1 and depth < 2 and rng.random() < 0.35:
                size = min(rng.choice([2, 2, 3, 7]), self._left)
                steps.append(Group([self._member(not is_last, depth + 1) for _ in range(size)]))
                # Celery itself drops the arguments of some longer chains that begin with a group.
                if takes_value and not position:
                    return steps if is_last else [*steps, self._part(in_header)]
            else:
                steps.append(self._part(in_header and is_last))
            if is_last:
                break
        return steps

    def _member(self, in_header, depth):
        is_chain = self._random.random() < 0.3
        steps = self._steps(in_header, True, depth) if is_chain else [self._part(in_header)]
        # Celery would splice a group that stands alone.
        is_group = len(steps) == 1 and isinstance(steps[0], Group)
        return [*steps, self._part(in_header)] if is_group else steps

    def _part(self, in_header=False, act=None):
        rng, is_bare = self._random, act is not None
        self._left -= 1
        if not is_bare:
            acts = ["ignore", "halt"] if rng.random() < self._cut_rate else _ACTS
            act = "add" if in_header and rng.random() < 0.2 else rng.choice(acts)
        part = Part(f"p{len(self.parts)}", rng.choice(list(PARTS)), act)
        self.parts[part.name] = part
        if act == "replace":
            is_loop = rng.random() < 0.3
            part.replacement = self._loop(in_header) if is_loop else self._steps(in_header)
            # Celery cannot link to a chord whose body is a group.
            if sum(isinstance(step, Group) for step in part.replacement[-2:]) == 2:
                part.replacement.append(self._part(in_header))
        elif act == "add":
            # Two that add in one place would do so in any order.
            count = rng.choice([1, 1, 2, 4])
            part.added = [[self._part(count == 1)] for _ in range(count)]
        if not is_bare:
            part.immutable = rng.random() < 0.15
            part.countdown = rng.choice([0.5, 3]) if rng.random() < 0.08 else 0
            part.errback = rng.choice(["called", "sent"]) if rng.random() < 0.3 else None
            part.link = self._steps(takes_value=True) if rng.random() < 0.12 else None
        return part

    def _loop(self, in_header):
        """A task that replaces itself a few times."""
        steps = [self._part(in_header)]
        for _ in range(self._random.randint(1, 3)):
            part = Part(f"p{len(self.parts)}", "part", "replace", replacement=steps)
            self.parts[part.name], steps = part, [part]
        return steps


@dataclass
class Ending:
    value: object = None
    # What follows does not run.
    is_cut: bool = False
    # There is no value, because a task on the way to it was ignored or cut off.
    is_void: bool = False
    added: list = field(default_factory=list)


class Model:
    """Celery's rules. ``given`` gets the arguments of each part that is reached."""

    def __init__(self):
        self.given = {}

    def steps(self, steps, given=(), is_followed=False):
        for step in steps:
            if isinstance(step, Group):
                ending = self._group(step, given)
            else:
                ending = self.part(step, given, is_followed or step is not steps[-1])
            if ending.is_cut and step is not steps[-1]:
                return Ending(is_cut=True, is_void=True)
            given = [ending.value]
        return ending

    def _group(self, group, given):
        endings = [self.steps(member, given) for member in group.members]
        values = [value for each in endings for value in (each.value, *each.added)]
        is_cut = any(each.is_cut for each in endings)
        return Ending(values, is_cut, is_cut)

    def part(self, part, given, is_followed):
        self.given[part.name] = given = [] if part.immutable else list(given)
        if part.act == "ignore":
            return Ending(is_cut=True, is_void=True)
        if part.act == "replace":
            ending = self.steps(part.replacement, (), is_followed)
        else:
            ending = Ending(value_of(part.name, given), part.act == "halt" and is_followed)
        for added in map(self.steps, part.added):
            ending.added += [added.value, *added.added]
            ending.is_cut |= added.is_cut
        if part.link and not ending.is_void:
            self.steps(part.link, [ending.value])
        return ending
