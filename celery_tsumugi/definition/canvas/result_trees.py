"""Stores the ids in Celery's result object, so that any process can make that object again.

``as_tuple()`` recurses through the parents, which a long chain does not survive. So the tree is
stored as a flat list, in which each result names its parent and its members by their positions.
"""

import json
from collections.abc import Callable
from typing import Any

from celery.result import GroupResult

from celery_tsumugi.codec.values import dumps

# The name of the plan's page that says how many pages follow.
FIRST_PAGE = "result"
_PAGE_SIZE = 2**20


def page_names(first_page: str) -> list[str]:
    return [f"{FIRST_PAGE}:{number}" for number in range(int(first_page))]


def dump(result: Any) -> tuple[dict[str, str], list[str]]:
    """Gives the pages, and the ids of the groups."""
    results = [] if result is None else [result]
    parents: dict[int, int] = {}
    rows: list[list[Any]] = []
    # The list grows meanwhile, and a member always comes after its group.
    for each in results:
        if (parent := each.parent) is not None and id(parent) not in parents:
            parents[id(parent)] = len(results)
            results.append(parent)
        if isinstance(each, GroupResult):
            first = len(results)
            results += each.results
            detail: Any = [first, len(results)]
        else:
            detail = int(bool(each.ignored))
        rows.append([str(each.id), parents.get(id(parent)), detail])
    text = dumps(rows)
    texts = [text[at : at + _PAGE_SIZE] for at in range(0, len(text), _PAGE_SIZE)]
    pages = dict(zip(page_names(str(len(texts))), texts, strict=True))
    return pages | {FIRST_PAGE: str(len(texts))}, [r[0] for r in rows if isinstance(r[2], list)]


def ids_in(text: str) -> list[str]:
    return [result_id for result_id, *_ in json.loads(text)]


def load(text: str, make_result: Callable[[str], Any], make_group: Callable[..., Any]) -> Any:
    rows = json.loads(text)
    results: list[Any] = [None] * len(rows)
    for index, (result_id, _, detail) in reversed(list(enumerate(rows))):
        if isinstance(detail, list):
            results[index] = make_group(result_id, results[slice(*detail)])
        else:
            results[index] = make_result(result_id)
            results[index].ignored = bool(detail)
    for result, (_, parent, _) in zip(results, rows, strict=True):
        result.parent = None if parent is None else results[parent]
    return results[0] if results else None
