"""From a seed, the source of a canvas and its call, in the words of `building`."""

import random
from itertools import count


def describe(seed):
    return Generator(seed).call()


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = count(1)
        self.tasks_left = self.random.choice([4, 8, 12, 16])
        # A failure hides what comes after it, so many canvases have none.
        self.failure_rate = self.random.choice([0, 0, 0.12, 0.3])

    def chance(self, rate):
        return self.random.random() < rate

    def pick(self, **weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def label(self, letter):
        return repr(f"{letter}{next(self.numbers)}")

    def value(self):
        return self.random.choice(["7", "'x'", "None", "(1, 2)", "{1: 'one'}", "[]"])

    def call(self):
        kind = self.pick(chain=40, chord=32, group=18, task=6, mapping=2, chunks=2, nothing=1)
        source = self.canvas(self.random.choice([2, 3, 3, 4]), kind)
        if self.chance(0.08):
            source = f"frozen({source})"
        parts = [source]
        if self.chance(0.4):
            parts += [self.value() for _ in range(self.random.randint(1, 2))]
        if self.chance(0.15):
            parts.append(f"extra={self.value()}")
        if self.chance(0.1):
            parts.append("task_id=new_id()")
        # Celery refuses these options for a group.
        if kind in ("chord", "task") or (kind == "chain" and "chunks" not in source):
            if self.chance(0.08):
                parts.append(f"link={self.link()}")
            if self.chance(self.failure_rate):
                parts.append(f"link_error={self.errback()}")
        source = f"call({', '.join(parts)})"
        return f"header_errbacks() and {source}" if self.chance(self.failure_rate / 2) else source

    def canvas(self, depth, kind=None, **weights):
        if kind is None and (depth <= 0 or self.tasks_left <= 0):
            kind = "task"
        usual = {"task": 55, "chain": 14, "group": 12, "chord": 14, "mapping": 4}
        kind = kind or self.pick(**usual | weights)
        source = getattr(self, kind)(depth - 1)
        if kind == "nothing":
            return source
        if self.chance(0.1):
            source = f"linked({source}, {self.link()})"
        if self.chance(self.failure_rate * (0.7 if kind == "task" else 1.4)):
            source = f"guarded({source}, {self.errback()})"
        if self.chance(0.07):
            source = f"stamped({source}, {self.pick(red=1, blue=1)}={self.label('s')})"
        if self.chance(0.07):
            source = f"rebuilt({source})"
        return source

    def task(self, depth, adds=False):
        self.tasks_left -= 1
        parts = [self.label("t")]
        if self.chance(0.15):
            parts.append(self.value())
        if self.chance(0.04):
            parts.append("extra='own'")
        if self.chance(0.1):
            parts.append(f"retries={self.random.randint(1, 2)}")
        if adds:
            parts.append(f"adds={self.addition()}")
        elif self.chance(self.failure_rate):
            parts.append(f"fails={self.pick(Boom=1, Bang=1)!r}")
        elif depth > -2 and self.tasks_left > -3 and self.chance(0.13):
            parts.append(f"becomes={self.replacement(depth)}")
        elif self.chance(0.15):
            parts.append("odd=True")
        return f"{self.pick(s=85, si=15)}({', '.join(parts)})"

    def replacement(self, depth):
        if self.chance(0.2):
            return f"s({self.label('t')}, becomes={self.replacement(depth)})"
        return self.canvas(depth, self.pick(task=3, chain=3, group=2, chord=2))

    def addition(self):
        if self.chance(0.25):
            header = f"[s({self.label('t')}), s({self.label('t')})]"
            return f"chord({header}, s({self.label('t')}))"
        fails = ", fails='Boom'" if self.chance(self.failure_rate) else ""
        return f"s({self.label('t')}{fails})"

    def chain(self, depth):
        steps = [self.canvas(depth) for _ in range(self.random.choice([1, 2, 2, 2, 3, 3, 4]))]
        if self.chance(0.08):
            steps.insert(self.random.randint(0, len(steps)), self.empty())
        if len(steps) > 1 and self.chance(0.5):
            return f"({' | '.join(steps)})"
        return f"chain({', '.join(steps)})"

    def members(self, depth, adding_rate=0):
        members = [
            self.task(depth, adds=True) if self.chance(adding_rate) else self.canvas(depth, group=4)
            for _ in range(self.random.choice([1, 2, 2, 2, 3, 3]))
        ]
        if self.chance(0.04):
            members.insert(self.random.randint(1, len(members)), self.empty())
        return f"[{', '.join(members)}]"

    def group(self, depth):
        if self.chance(0.06):
            return f"chunks({self.items()}, 2).group()"
        return f"group({self.members(depth)})"

    def chord(self, depth):
        header = "[]" if self.chance(0.04) else self.members(depth, adding_rate=0.07)
        if self.chance(0.3):
            header = f"group({header})"
        return f"chord({header}, {self.canvas(depth, group=8, chord=6)})"

    def mapping(self, _):
        return f"{self.pick(xmap=1, starmap=1)}({self.items()})"

    def chunks(self, _):
        source = f"chunks({self.items()}, 2)"
        return f"({source} | s({self.label('t')}))" if self.chance(0.3) else source

    def items(self):
        self.tasks_left -= 1
        # An item whose label starts with "x" fails.
        letters = ["x" if self.chance(self.failure_rate / 2) else "m" for _ in range(4)]
        return f"[{', '.join(map(self.label, letters[: self.random.randint(1, 4)]))}]"

    def nothing(self, _):
        return self.random.choice(["group([])", "xmap([])", "starmap([])"])

    def empty(self):
        return self.random.choice(["group([])", "chain()"])

    def link(self):
        fails = ", fails='Bang'" if self.chance(0.1) else ""
        return f"{self.pick(s=3, si=1)}({self.label('l')}{fails})"

    def errback(self):
        immutable = ", immutable=True" if self.chance(0.25) else ""
        return f"{self.pick(sent=1, called=1)}({self.label('e')}{immutable})"
