import random
import re
from itertools import combinations
from xml.etree import ElementTree

import pytest

from celery_tsumugi import Kind, NodeShape
from celery_tsumugi.graphs import to_dot, to_mermaid, to_svg
from celery_tsumugi.graphs.layout import Layout
from tests.django_tsumugi.shop import Shop

SVG = "{http://www.w3.org/2000/svg}"


def graph(**after):
    return [NodeShape(name, task="t", after=tuple(sources)) for name, sources in after.items()]


def chain(length):
    return graph(**{f"n{i}": [f"n{i - 1}"] if i else [] for i in range(length)})


def boxes(svg):
    found = {}
    for group in ElementTree.fromstring(svg).iter(f"{SVG}g"):
        x, y = map(float, re.findall(r"-?[\d.]+", group.get("transform")))
        rect = group.find(f"{SVG}rect")
        far = x + float(rect.get("width")), y + float(rect.get("height"))
        found[group.get("data-node")] = x, y, *far
    return found


@pytest.mark.parametrize("seed", range(30))
def test_boxes_lie_apart_inside_the_picture_and_edges_run_one_way(seed):
    dice, after = random.Random(seed), {}
    for number in range(dice.randint(1, 40)):
        earlier = list(after)[-dice.choice([2, 40]) :]
        name = f"{'n' * dice.randint(1, 50)}{number}"
        after[name] = dice.sample(earlier, min(len(earlier), dice.randint(0, 3)))
    svg = to_svg(graph(**after))
    placed, root = boxes(svg), ElementTree.fromstring(svg)
    assert placed.keys() == after.keys()
    for a, b in combinations(placed.values(), 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]
    for left, top, right, bottom in placed.values():
        assert 0 <= left < right <= int(root.get("width"))
        assert 0 <= top < bottom <= int(root.get("height"))
    edges = [(placed[a], placed[b]) for b, sources in after.items() for a in sources]
    assert all(a[2] < b[0] for a, b in edges) or all(a[3] < b[1] for a, b in edges)


def test_a_short_chain_runs_across_and_a_long_one_down():
    assert len({top for _, top, _, _ in boxes(to_svg(chain(4))).values()}) == 1
    assert len({left for left, _, _, _ in boxes(to_svg(chain(30))).values()}) == 1


def test_a_crossing_is_avoided():
    placed = boxes(to_svg(graph(a="", b="", c="b", d="a")))
    assert (placed["a"][1] < placed["b"][1]) == (placed["d"][1] < placed["c"][1])


def test_long_edges_to_one_node_share_a_lane():
    nodes = chain(200)
    layout = Layout([*nodes, NodeShape("end", after=tuple(node.id for node in nodes))])
    assert max(map(len, layout.layers)) == 2


def test_each_form_shows_states_and_links(memory_rig):
    run = Shop(memory_rig).failed(parcels=10)
    drawing = run.graph, run.children(), {"charge": "/runs?a=1&b=2"}
    for draw in to_svg, to_mermaid, to_dot:
        assert "FAILED · 2 attempts" in draw(*drawing)
        assert "COMPLETED · 9/10 · 1 failed" in draw(*drawing)
    link = ElementTree.fromstring(to_svg(*drawing)).find(f"{SVG}a")
    assert (link.get("href"), link[0].get("data-node")) == ("/runs?a=1&b=2", "charge")
    assert 'click n1 href "/runs?a=1&b=2"' in to_mermaid(*drawing)
    assert 'URL="/runs?a=1&b=2"' in to_dot(*drawing)


def test_names_stay_text():
    nodes = [
        NodeShape("end", task='<b>"\\'),
        NodeShape("each", Kind.FAN_OUT, "shop.send", ("end",), "failure"),
    ]
    texts = ElementTree.fromstring(to_svg(nodes, title='"<')).iter(f"{SVG}text")
    assert [text.text for text in texts] == ["end", '<b>"\\', "each", "[failure] each: send"]
    assert to_mermaid(nodes).splitlines()[1:4] == [
        '    n0("end<br>#60;b#62;#34;\\"):::declared',
        '    n1[["each<br>[failure] each: send"]]:::declared',
        "    n0 -.-> n1",
    ]
    assert r'"end" [label="end\n<b>\"\\"' in to_dot(nodes)
    assert '"end" -> "each" [style=dashed]' in to_dot(nodes)
