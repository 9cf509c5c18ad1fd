"""The commands on the runs of canvases, with a real worker."""

import json
from xml.etree import ElementTree

import pytest
from celery import chain, chord, group

from celery_tsumugi import Args
from tests.support.cluster import reaches, settle, unique
from tests.support.servers import eventually


def lines_of(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def line_with(result, start):
    [line] = [line for line in lines_of(result) if start in line]
    return line


def test_a_failed_canvas_is_shown_drawn_found_by_a_task_id_and_resumed(cli, cluster):
    echo, gate = cluster.echo, unique()
    members = [*(echo.si(n) for n in range(11)), cluster.complain.si("no", gate)]
    first = echo.si(1).set(link=cluster.odd.si(2))
    run = cluster.tsumugi.start(first | chord(members, echo.s()), name="album")
    assert settle(run).error_node == "main:1:11"

    shown = cli("show", run.id)
    assert "FAILED with 1 failed child" in lines_of(shown)[0]
    assert "━" not in line_with(shown, "✓ main:0 echo COMPLETED")
    assert "2 is even after main:0" in line_with(shown, "✗ main:0:link.0:0 link: odd FAILED")
    assert "11/12 1 failed" in line_with(shown, "✗ main:1 group of 12: echo… FAILED")
    assert "ValueError: no" in line_with(shown, "✗ main:1:11 FAILED")
    assert line_with(shown, "- main:2 echo SKIPPED an earlier step has failed after main:1")
    assert line_with(cli("show", run.id, "--node", "main:0:link.0"), "✗ main:0:link.0:0 odd")
    assert run.id in cli("runs", "--flow", "album").stdout

    task_id = run.node("main:2").task_id
    assert line_with(cli("show", task_id, "--node", "main:2"), f"task id {task_id}")
    assert "n0 -.->|link| n1" in cli("graph", task_id).stdout
    assert '"main:1" -> "main:2"' in cli("graph", run.id, "--format", "dot").stdout
    svg = ElementTree.fromstring(cli("graph", run.id, "--format", "svg").stdout)
    drawn = [each.get("data-node") for each in svg.iter() if each.get("data-node")]
    assert drawn == [box["id"] for box in cli.json("graph", run.id)["outline"]]
    assert drawn == ["main:0", "main:0:link.0:0", "main:1", "main:2"]

    assert "declared node" in cli("resume", run.id, "--from-node", "main:1:11", code=2).stderr
    cluster.kit.open(gate)
    assert json.loads(cli("resume", task_id, "--wait").stdout) == [*range(11), "mended"]
    assert line_with(cli("watch", run.id), "✓ main:2 echo COMPLETED")


def test_a_long_chain_that_waits_is_folded_explained_and_cancelled(cli, cluster):
    steps = [cluster.echo.si(n) for n in range(40)]
    steps[20].set(queue="nowhere")
    run = cluster.tsumugi.start(chain(steps))
    reaches(run, "main:20", "QUEUED")
    shown = cli("show", run.id)
    assert "16/16" in line_with(shown, "✓ main:2..17 16 steps COMPLETED")
    assert "queue 'nowhere'" in line_with(shown, "○ main:20 echo")
    assert line_with(shown, "· main:26..37 12 steps PENDING")
    assert (
        f"{run.id}: main:20 waits for a worker on queue 'nowhere'" in cli("doctor", code=1).stdout
    )
    cli("cancel", run.id)
    cli("watch", run.id, code=3)


@pytest.mark.parametrize(
    "name",
    [
        *(f"celery.{name}" for name in ("map", "starmap", "chunks", "chord", "group", "chain")),
        *("celery.chord_unlock", "tsumugi.advance", "tsumugi.errbacks"),
    ],
)
def test_tasks_that_take_signatures_cannot_be_started_by_name(cli, cluster, name):
    assert name in cluster.app.tasks
    given = json.dumps({"task": cluster.echo.s(), "it": [1]})
    assert "no flow, workflow or task" in cli("start", name, "--input", given, code=2).stderr
    assert cluster.tsumugi.runs(flow=name) == []


def test_a_signature_is_no_target_and_as_an_input_it_stays_data(cli, cluster):
    text = json.dumps(cluster.complain.si("ran") | cluster.echo.s())
    assert "no flow, workflow or task" in cli("start", text, code=2).stderr
    assert "unexpected keyword" in cli("start", "echo", "--input", text, code=2).stderr
    run = cli.start("echo", [json.loads(text)])
    assert run.wait(60) == json.loads(text)
    assert [node.task for node in run.nodes()] == ["echo"]


def test_argsrepr_hides_arguments_from_commands_and_logs(cli, cluster):
    secret, hidden = unique(), {"argsrepr": "(hidden)", "kwargsrepr": "{hidden}"}
    complain, start = cluster.complain, cluster.tsumugi.start
    members = complain.si("a", secret).set(**hidden), complain.si("b", gate=secret).set(**hidden)
    last = complain.si("c", secret).set(**hidden)
    runs = [
        start(chord(group(members), last, app=cluster.app), name="hiding"),
        start(complain, Args("d", secret), celery_options=hidden),
    ]
    printed = []
    for run in runs:
        assert settle(run).state == "FAILED"
        commands = [("show",), ("graph",), *(("show", "--node", n.id) for n in run.nodes())]
        for name, *options in commands:
            printed += [cli(name, run.id, *options, *more).output for more in ((), ["--json"])]
        printed.append(cli("watch", run.id, "--json", code=1).output)
    assert "(hidden)" in "".join(printed)
    assert secret not in "".join(printed)
    eventually(lambda: "ValueError: d" in cluster.workers[0].log)
    assert secret not in cluster.workers[0].log
