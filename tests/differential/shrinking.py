"""Cuts a canvas down to a smallest one that still differs in the same way."""

import ast
import copy

WRAPPERS = {"call", "linked", "guarded", "stamped", "rebuilt", "frozen"}
CANVASES = {"s", "si", "chain", "group", "chord", "xmap", "starmap", "chunks", *WRAPPERS}


def is_canvas(node):
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", "group") in CANVASES
    return isinstance(node, ast.BinOp | ast.BoolOp)


def simpler(node):
    """Each is the node with one thing less."""
    if is_canvas(node):
        yield from (inner for inner in ast.walk(node) if inner is not node and is_canvas(inner))
    for name, value in ast.iter_fields(node):
        if isinstance(value, ast.AST):
            variants = simpler(value)
        elif isinstance(value, list):
            variants = simpler_lists(value)
        else:
            continue
        for variant in variants:
            changed = copy.copy(node)
            setattr(changed, name, variant)
            yield changed


def simpler_lists(items):
    for index, item in enumerate(items):
        if isinstance(item, ast.keyword) or is_canvas(item) or index:
            yield items[:index] + items[index + 1 :]
        if is_canvas(item) or isinstance(item, ast.List | ast.keyword):
            yield from ([*items[:index], other, *items[index + 1 :]] for other in simpler(item))


def is_sound(source):
    """A cut may leave a chord without a body, or an adder without a chord."""
    nodes = list(ast.walk(tree := ast.parse(source, mode="eval")))
    if not is_canvas(tree.body):
        return False
    wrappers = (node for node in nodes if is_call(node, *WRAPPERS))
    if not all(node.args and is_canvas(node.args[0]) for node in wrappers):
        return False
    chords = [node for node in nodes if is_call(node, "chord")]
    if any(len(chord.args) != 2 or is_call(chord.args[0], "s", "si") for chord in chords):
        return False
    headers = (c.args[0].args[:1] if is_call(c.args[0], "group") else c.args[:1] for c in chords)
    members = [member for found in headers for h in found for member in getattr(h, "elts", ())]
    adders = (n for n in nodes if is_call(n, "s", "si") and "adds" in [k.arg for k in n.keywords])
    return all(adder in members for adder in adders)


def is_call(node, *names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def shrink(verdict, compare, batch=25):
    """``compare`` gives verdicts for sources."""
    tried = set()
    while True:
        tree = ast.parse(verdict.source, mode="eval").body
        sources = sorted(filter(is_sound, set(map(ast.unparse, simpler(tree))) - tried), key=len)
        sources = sources[:batch]
        if not sources:
            return verdict
        tried.update(sources)
        alike = (
            other
            for other in compare(sources)
            if other.differences and other.symptoms.keys() == verdict.symptoms.keys()
        )
        verdict = next(alike, verdict)
