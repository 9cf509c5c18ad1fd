"""References stand for values of a run, and their misuse is found at import."""

from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import pytest
from celery import Celery, shared_task
from celery.exceptions import Ignore
from pydantic import BaseModel
from typing_extensions import TypedDict

from celery_tsumugi import (
    Args,
    FlowBuilder,
    FlowDefinitionError,
    InvalidStateError,
    NodeNotFoundError,
    Tsumugi,
    context,
)
from celery_tsumugi.codec import hints
from celery_tsumugi.graphs import to_dot, to_mermaid, to_svg
from celery_tsumugi.testing import run_locally, simulate_flow


class Address(TypedDict):
    city: str


class Line(NamedTuple):
    sku: str
    count: int


class Order(BaseModel):
    number: int
    lines: list[Line] = []
    prices: dict[str, int] = {}
    address: Address | None = None
    is_urgent: bool = False

    @property
    def label(self):
        return f"order {self.number}"

    def is_paid(self):
        return False


@dataclass
class Receipt:
    total: int


ORDER = {
    "number": 7,
    "lines": [["silk", 2], ["wool", 0], ["flax", 3]],
    "prices": {"silk": 10, "wool": 5, "flax": 1},
    "address": {"city": "Yuki"},
}


@pytest.fixture
def rig(memory_rig):
    rig = memory_rig

    @rig.task
    def cost(count: int, price: int) -> Receipt:
        return Receipt(count * price)

    rig.cost = cost
    return rig


def result(rig, flow, value=None):
    run = flow.start(value)
    rig.drain()
    return run.wait(0)


def test_references_give_parts_of_the_input_the_items_and_the_results(rig):
    @rig.flow
    def bill(f: FlowBuilder[Order]):
        price = f.input.prices[f.item.sku]
        each = f.fan_out(
            "cost", rig.cost, over=f.input.lines, key=f.item.sku, input=Args(f.item[1], price=price)
        )
        first = f.node("first", rig.echo, input={"value": each.values[0].total})
        parts = [f.input.label, (f.input.address["city"], 1), {"last": f.input.lines[-1:][0].sku}]
        return f.node("all", rig.echo, input=Args([*parts, first.result, each.result.total]))

    expected = ["order 7", ("Yuki", 1), {"last": "flax"}, 20, 3]
    assert result(rig, bill, ORDER) == run_locally(bill, ORDER).wait() == expected
    assert [node.after for node in bill.shape.nodes] == [(), ("cost",), ("first", "cost")]
    simulated = simulate_flow(bill, ORDER, results={"cost": Receipt(4)})
    assert [node.payload for node in simulated.nodes if node.id == "first"] == [{"value": 4}]


def test_values_are_the_successes_in_the_items_order_and_are_collected_for_nobody_else(rig):
    @rig.task
    def invert(number):
        if number is None:
            raise Ignore
        return 1 / number

    @rig.flow
    def flow(f):
        each = f.fan_out("each", invert, over=[4, 0, None, *range(1, 300)], max_failures=1)
        f.node("counts", rig.echo, input=Args(each.result))
        return f.node("values", rig.echo, input=Args(each.values))

    run = flow.start()
    rig.drain()
    assert run.wait(0) == [0.25, *(1 / n for n in range(1, 300))]
    assert "0.25" not in repr(run.node("counts").payload) + repr(run.node("each").result)


def test_a_reference_is_a_condition_and_the_input_of_a_subflow(rig):
    @rig.workflow
    def ship(order: Order, step):
        return order.number

    @rig.flow
    def flow(f: FlowBuilder[Order]):
        urgent = f.node("urgent", rig.echo, when=f.input.is_urgent)
        f.node("never", rig.echo, when=False)
        f.node("reads", rig.echo, input=Args(urgent.result), trigger="always")
        f.subflow("part", ship, input={"number": f.input.lines[0].count})
        f.node("whole", ship, input=f.input)

    run = flow.start(ORDER)
    rig.drain()
    assert [(node.state, node.result) for node in run.nodes()] == [
        *[("SKIPPED", None)] * 2,
        ("FAILED", None),
        ("COMPLETED", 2),
        ("COMPLETED", 7),
    ]
    assert "DependencyError: node 'urgent' has no result" in run.status().error


def test_a_part_that_is_missing_in_a_run_fails_the_node_and_shows_no_value(rig):
    flow = rig.flow(name="flow")(lambda f: f.node("a", rig.echo, input=Args(f.input.token)))
    run = flow.start({"token": "hunter2"})
    assert "f.input is a dict, which has no .token; write ['token']" in run.status().error
    assert "hunter2" not in run.status().error


@pytest.mark.parametrize(
    ("when", "message"),
    [
        (lambda f: f.input.items, "f.input.items is a method; write ['items']"),
        (lambda f: lambda i, d: f.input, "In a callback, write `i` for the input"),
    ],
)
def test_a_condition_that_is_no_value_fails_its_node(rig, when, message):
    flow = rig.flow(name="flow")(lambda f: f.node("a", rig.echo, when=when(f)))
    assert message in flow.start({"items": []}).status().error


def test_a_slice_may_end_at_a_reference(rig):
    @rig.flow
    def flow(f):
        return give(f, rig, f.input["rows"][1 : f.input["end"]])

    assert result(rig, flow, {"rows": [1, 2, 3, 4], "end": 3}) == [2, 3]


@pytest.mark.parametrize("kind", ["dataclass", "model"])
def test_a_field_may_name_a_class_that_is_defined_after_the_flow(rig, monkeypatch, kind):
    class Parcel(BaseModel if kind == "model" else object):
        weight: int
        receipt: "Later"  # noqa: F821

    if kind == "dataclass":
        dataclass(Parcel)

    @rig.task
    def pack() -> Parcel:
        return {"weight": 1, "receipt": {"total": 2}}

    @rig.flow
    def flow(f):
        parcel = f.node("pack", pack).result
        return give(f, rig, [parcel.weight, parcel.receipt.total])

    monkeypatch.setitem(globals(), "Later", Receipt)
    assert hints.field_hints(Parcel)["receipt"] is Receipt
    assert result(rig, flow) == [1, 2]


def test_an_annotation_that_is_prose_says_nothing(rig):
    @rig.task
    def total() -> "the sum, in cents":  # noqa: F722
        return 3

    assert result(rig, rig.flow(name="f")(lambda f: give(f, rig, f.node("a", total).result))) == 3


def test_references_make_the_version_that_callbacks_make(rig):
    def with_references(f):
        first = f.node("a", rig.echo, input=Args(1))
        f.node("b", rig.echo, input=Args(first.result), when=first.result)

    def with_callbacks(f):
        first = f.node("a", rig.echo, input=lambda i, d: Args(1))
        f.node("b", rig.echo, after=[first], input=lambda i, d: Args(d[first]))

    new, old = rig.flow(name="f")(with_references), rig.twin().flow(name="f")(with_callbacks)
    assert new.shape.version == old.shape.version


def test_a_handler_refers_to_the_failure_and_to_nodes_far_upstream(rig):
    @rig.flow
    def flow(f):
        each = f.fan_out("each", rig.echo, over=[1, 2])
        f.node("bad", rig.boom, after=[f.node("between", rig.echo, after=[each])])
        f.on_failure("alert", rig.echo, input=Args([f.failure.node, each.values]))
        f.on_failure("quiet", rig.echo, when=f.failure.type[:0])

    run = flow.start()
    rig.drain()
    assert (run.node("alert").result, run.node("quiet").state) == (["bad", [1, 2]], "SKIPPED")
    assert "alert" in to_mermaid(run.outline())


def other_flows(rig):
    found = []
    rig.flow(name="other")(lambda f: found.append(f.node("a", rig.echo).result))
    return found[0]


def give(f, rig, value):
    return f.node("given", rig.echo, input=Args(value))


MISTAKES = [
    (lambda f, r: 1 if f.input.is_urgent else 2, r"f.input.is_urgent .* `if`.* when="),
    (lambda f, r: f.input.number * 2, "arithmetic.* callback"),
    (lambda f, r: 1 + f.input.number, "arithmetic"),
    (lambda f, r: f.input.number == 1, "compared"),
    (lambda f, r: f"{f.input.number}", "put into a text"),
    (lambda f, r: give(f, r, f"{f.input.number!r}"), "put into the text"),
    (lambda f, r: list(f.input.lines), "no loop.* f.fan_out"),
    (lambda f, r: len(f.input.lines), "measured"),
    (lambda f, r: f.input.label.upper(), "cannot be called"),
    (lambda f, r: {f.input.number}, "member of a set"),
    (lambda f, r: give(f, r, other_flows(r)), "a.result of another flow"),
    (lambda f, r: give(f, r, f.failure), "only f.on_failure has"),
    (lambda f, r: f.on_failure("a", r.echo, input=Args(f.failure.mesage)), "mean 'message'"),
    (lambda f, r: give(f, r, f.item), "only a fan-out's input"),
    (lambda f, r: f.fan_out("a", r.echo, over=f.item), "only a fan-out's input"),
    (lambda f, r: f.fan_out("a", r.echo, over=[1], key=f.input.number), "only to f.item"),
    (lambda f, r: f.fan_out("a", r.echo, over=iter([1])), "only the first run"),
    (lambda f, r: f.fan_out("a", r.echo, over="abc"), "over must be"),
    (lambda f, r: give(f, r, f.input.numbr), "no field 'numbr'; did you mean 'number'"),
    (lambda f, r: give(f, r, f.input["number"]), "has no items"),
    (lambda f, r: give(f, r, f.input.address.city), r"write f.input.address\['city'\]"),
    (lambda f, r: give(f, r, f.input.address["town"]), "no field 'town'"),
    (lambda f, r: f.fan_out("a", r.echo, over=f.input.lines, key=f.item.id), "no field 'id'"),
    (
        lambda f, r: give(f, r, f.node("a", r.cost, input=Args(1, 2)).result.sum),
        "Receipt, which has no field",
    ),
    (
        lambda f, r: give(f, r, f.fan_out("a", r.cost, over=[], input=f.item).values[0].sum),
        "no field 'sum'",
    ),
    (lambda f, r: give(f, r, f.node("a", r.echo).values), "no fan-out.* .result"),
    (lambda f, r: give(f, r, f.node("a", r.echo)), r"node itself.* \.result"),
    (lambda f, r: give(f, r, Receipt(f.input.number)), "a Receipt holds the reference"),
    (lambda f, r: give(f, r, Order(number=f.input.number)), "to the model Order.* Give a dict"),
    (lambda f, r: f.node("a", r.echo.s(f.input)), "the signature holds.* input=Args"),
    (lambda f, r: f.node("a", r.echo, queue=f.input.label), "the option queue holds"),
    (lambda f, r: f.node("a", r.echo, after=f.input), "after must be a list of nodes"),
    (lambda f, r: f.node("a", r.echo, input=f.input), r"write Args\(f.input\)"),
    (lambda f, r: f.node("a", r.echo, input=5), "input must be Args"),
    (lambda f, r: f.node("a", r.cost), "'count'. Without input=.* no arguments"),
    (lambda f, r: f.fan_out("a", r.cost, over=[1]), "'price'. Without input=.* only the item"),
    (lambda f, r: f.fan_out("a", r.echo, over=f.input.number), "over needs items.* int"),
    (
        lambda f, r: f.fan_out("b", r.echo, over=f.fan_out("a", r.echo, over=[]).result),
        "write a.values",
    ),
    (lambda f, r: f.node("a", r.echo, when=f.input.is_paid), "is_paid is a method; call it"),
    (lambda f, r: give(f, r, f.input.prices.items), r"write f.input.prices\['items'\]"),
    (lambda f, r: timedelta(days=f.input.number), "to a function.* callback"),
    (lambda f, r: f.node("a", r.cost, input=Args(1)), r"cost\(count, price\).* 'price'"),
    (lambda f, r: f.node("a", r.cost, input=Args(1, 2, tax=3)), "unexpected keyword.* 'tax'"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_is_named_at_import(rig, mistake, message):
    def flow(f: FlowBuilder[Order]):
        mistake(f, rig)

    with pytest.raises(FlowDefinitionError, match=message):
        rig.flow(flow)


@pytest.mark.parametrize("how", ["lazy", "shared", "finalized"])
def test_arguments_are_checked_without_finalizing_the_app(monkeypatch, how):
    monkeypatch.setattr("celery._state._on_app_finalizers", set())
    monkeypatch.setattr("celery._state._get_active_apps", list)
    app = Celery("lazy", broker="memory://", set_as_current=False)
    tsumugi = Tsumugi(app)
    if how == "finalized":
        app.finalize()
    decorate = shared_task if how == "shared" else app.task

    @decorate(bind=True)
    def bound(self, one): ...

    @decorate(typing=False)
    def unchecked(): ...

    @tsumugi.flow
    def right(f):
        f.node("bound", bound, input=Args(f.input))
        f.node("unchecked", unchecked, input=Args(f.input))

    with pytest.raises(FlowDefinitionError, match="too many"):
        tsumugi.flow(name="wrong")(lambda f: f.node("a", bound, input=Args(1, 2)))
    assert app.finalized == (how == "finalized")


def test_graphs_show_data_and_conditions_of_a_flow_and_of_its_run(rig):
    @rig.flow
    def flow(f):
        data, order = f.node("data", rig.echo), f.node("order", rig.echo)
        f.node("end", rig.echo, after=[order], input=Args(data.result), when=lambda i, d: True)

    run = flow.start()
    for nodes in flow.shape.nodes, run.graph, rig.tsumugi.run(run.id).outline():
        assert {"n0 ==> n2", "n1 --> n2"} <= set(map(str.strip, to_mermaid(nodes).splitlines()))
        assert '"data" -> "end" [penwidth=2.5]' in to_dot(nodes)
        assert to_dot(nodes).count("penwidth") == to_svg(nodes).count('class="edge data"') == 1
        assert to_mermaid(nodes).count("[when] echo") == 1


def test_results_pages_through_spawned_children_and_leaves_out_steps(rig):
    @rig.task
    def spawning(count: int):
        context().step.do("step", rig.echo, "no child of its own")
        for number in range(count):
            context().spawn(f"c{number}", rig.cost, Args(number, 2))
        if count > 1:
            context().spawn("deeper", spawning, Args(1))

    @rig.task
    def reading():
        with pytest.raises(NodeNotFoundError, match="did you mean 'root'"):
            next(context().results("rot"))
        with pytest.raises(NodeNotFoundError):
            next(context().results("root:none"))
        with pytest.raises(InvalidStateError, match="list it in `after`"):
            next(context().results("read"))
        rig.calls += [list(context().results(node)) for node in ("root", "root:deeper")]

    @rig.flow
    def flow(f):
        f.node("read", reading, after=[f.node("root", spawning, input=Args(300))])

    result(rig, flow)
    children = [(f"c{number}", Receipt(2 * number)) for number in range(300)]
    assert rig.calls[-2:] == [[*children, ("deeper", None)], children[:1]]
