import json
from xml.etree import ElementTree

import pytest
from celery import Celery

from celery_tsumugi import Run, StoreUnavailableError, Tsumugi
from celery_tsumugi.cli import tree
from celery_tsumugi.cli.tree import outline
from celery_tsumugi.plain import plain
from tests.cli.conftest import invoke
from tests.support.cluster import reaches, settle, unique
from tests.support.servers import eventually

ANN = '{"name": "Ann"}'


def rows(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_flows_are_listed_with_their_inputs(cli):
    assert {"greet flow 2 name, [password]", "onboard workflow 1 any"} <= set(rows(cli("flows")))
    [greet] = [flow for flow in cli.json("flows") if flow["name"] == "greet"]
    assert [node["after"] for node in greet["nodes"]] == [[], ["first"]]


def test_start_prints_the_id_or_the_result(cli):
    name = unique()
    assert cli("start", "greet", "--input", ANN, "--id", name).stdout == f"greet:{name}\n"
    again = cli("start", "greet", "--input", "-", "--id", name, "--wait", stdin='{"name": "Bo"}')
    assert again.stdout == '"Hi Ann"\n'
    assert "exists already" in again.stderr


@pytest.mark.parametrize("given", ["[7]", '{"value": 7}'])
def test_a_task_takes_a_list_or_an_object(cli, given):
    assert cli("start", "echo", "--input", given, "--wait").stdout == "7\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_input_as_windows_saves_it(cli, tmp_path, encoding):
    data = '{\r\n  "name": "Zoë 紬"\r\n}\r\n'.encode(encoding)
    (tmp_path / "in.json").write_bytes(data)
    for given in f"@{tmp_path}/in.json", "-":
        result = cli("start", "greet", "--input", given, "--wait", stdin=data)
        assert json.loads(result.stdout) == "Hi Zoë 紬"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("strat", "did you mean 'start'?"),
        ("start", "Missing argument 'NAME'"),
        ("start gret", "did you mean 'greet'?"),
        ("start tidy", "did you mean 'tests.cli.app.tidy'?"),
        ("start greet --inptu 1", "--input"),
        ("start greet --input {}", "name"),
        ("start greet --input {name:1}", "--input is not JSON"),
        ("start greet --input @absent.json", "cannot read 'absent.json'"),
        ("start greet --input -", "save it as UTF-8"),
        ("start echo --input 1", "a list of arguments"),
        ("start approval --id a/b", "'a/b'"),
        ("start approval --timeout 1", "needs --wait"),
        ("runs --state faild", "did you mean 'FAILED'?"),
        ("runs --flow gret", "did you mean 'greet'?"),
        ("runs --limit 5000", "limit"),
        ("runs -A proj", "celery -A proj tsumugi"),
        ("show greet", "runs --flow greet"),
        ("show greet:absent", "no run 'greet:absent'"),
        ("graph gret", "did you mean 'greet'?"),
        ("graph greet --format png", "'mermaid', 'dot', 'svg'"),
        ("schedules gret", "did you mean 'greet'?"),
        ("pause ecko", "did you mean 'echo'?"),
    ],
)
def test_a_mistake_gets_one_line(cli, arguments, expected):
    result = cli(*arguments.split(), code=2, stdin='"Zoë"'.encode("cp1252"))
    [line] = result.stderr.splitlines()
    assert expected in line
    assert result.stdout == ""


def test_a_mistyped_run_is_suggested_and_left_alone(cli):
    run = cli.start("approval")
    for typed in run.id[:-1], run.id[:15], run.id.partition(":")[2]:
        assert f"did you mean {run.id!r}?" in cli("cancel", typed, code=2).stderr
    assert run.status().state == "RUNNING"


def test_other_troubles_have_codes_of_their_own(cli, tmp_path):
    assert "KeyError: 'user'" in cli("start", "onboard", "--input", "{}", code=2).stderr
    assert "--timeout" in cli("start", "onboard", "--wait", "--timeout", "nan", code=2).stderr
    broken = Celery(include=["tests.cli.absent"], set_as_current=False)
    assert "ModuleNotFoundError" in invoke(broken, "runs", code=6).stderr
    app = Celery(backend=f"db+sqlite:///{tmp_path}/absent/store", set_as_current=False)
    assert "Tsumugi(app)" in invoke(app, "runs", code=2).stderr
    Tsumugi(app)
    assert "the store is unavailable" in invoke(app, "runs", code=5).stderr


def test_a_failed_run_is_shown_and_resumed(cli, cluster):
    name = unique()
    given = json.dumps({"message": "no luck", "gate": name})
    failure = cli("start", "fragile", "--id", name, "--input", given, "--wait", code=1)
    assert failure.stderr.endswith("failed at node 'risky': ValueError: no luck\n")
    run = cluster.tsumugi.run(f"fragile:{name}")
    assert cli.json("show", run.id) == plain(run.status())
    assert "raise ValueError(message)" in rows(cli("watch", run.id, code=1))
    assert cli.json("show", run.id, "--node", "risky")["logs"][0]["text"] == "no luck"

    cluster.kit.open(name)
    assert cli("resume", run.id, "--wait").stdout == '"mended"\n'
    assert "COMPLETED" in cli("resume", run.id, code=2).stderr
    assert "did you mean 'first'?" in cli("resume", run.id, "--from-node", "frist", code=2).stderr
    before = run.node("first").finished_at
    cli("resume", run.id, "--from-node", "first", "--wait")
    assert run.node("first").finished_at > before


def test_send_reaches_a_workflow(cli):
    run = cli.start("onboard", {"user": unique()})
    reaches(run, "main", "WAITING")
    shown = cli("watch", run.id, "--timeout", 0, code=4)
    assert "waits for the event 'confirm'" in shown.stdout
    assert "├─ ✓ welcome done" in rows(shown)
    cli("send", run.id, "confirm", "--value", '{"ok": true}')
    assert json.loads(cli("watch", run.id, "--json").stdout.splitlines()[-1])["result"] == {
        "ok": True
    }


def test_post_drops_a_second_message_with_an_id(cli):
    run = cli.start("chat")
    assert "Posted" in cli("post", run.id, "say", "--value", '"hello"', "--id", "1").stderr
    assert "nothing new" in cli("post", run.id, "say", "--value", '"again"', "--id", "1").stderr
    cli("post", run.id, "say", "--value", "[2]")
    assert run.wait(30) == ["hello", [2]]


def test_waiting_tells_a_timeout_from_a_cancel(cli):
    name = unique()
    cli("start", "approval", "--id", name, "--wait", "--timeout", 0, code=4)
    assert "did you mean 'approve'?" in cli("send", f"approval:{name}", "aprove").stderr
    cli("cancel", f"approval:{name}")
    cli("watch", f"approval:{name}", code=3)
    cli("start", "approval", "--id", name, "--wait", code=3)


def test_terminate_takes_no_grace(cli):
    run = cli.start("approval")
    assert "without a grace" in cli("cancel", run.id, "--terminate", "--grace", 5, code=2).stderr
    cli("cancel", run.id, "--terminate")
    assert run.status().actions[-1].details == {"terminate": True}


def test_watch_outlasts_an_outage(cli, monkeypatch):
    run, status, outages = cli.start("echo"), Run.status, [StoreUnavailableError("gone")] * 2

    def flaky(self, **options):
        if outages:
            raise outages.pop()
        return status(self, **options)

    monkeypatch.setattr(Run, "status", flaky)
    assert cli("watch", run.id).stderr == "Waiting for the store. gone\n"


def test_runs_are_filtered_and_paged(cli):
    group = unique()
    runs = [cli.start("approval", None, "--group", group) for _ in range(3)]
    page = cli.json("runs", "--group", group, "--limit", 2)
    assert [run["id"] for run in page["runs"]] == [runs[2].id, runs[1].id]
    assert f"--before {runs[1].id}" in cli("runs", "--group", group, "--limit", 2).stderr
    [_, oldest] = rows(cli("runs", "--group", group, "--before", page["next"]))
    assert oldest.startswith(f"{runs[0].id} RUNNING")
    waiting = rows(cli("runs", "--group", group, "--state", "scheduled"))[1:]
    assert [row.endswith(f"waits for group {group!r}") for row in waiting] == [True, True]


def test_a_large_fan_out_is_folded_without_being_read(cli, cluster, monkeypatch):
    run = cli.start("sift", 300)
    settle(run)
    read, children = [], Run.children

    def counting(*arguments, **options):
        read.extend(page := children(*arguments, **options))
        return page

    monkeypatch.setattr(Run, "children", counting)
    shown = cli("show", run.id).stdout
    for part in "COMPLETED with 150 failed children", "150/300", "0 is even", "… 295 more":
        assert part in shown
    assert len(read) == 6
    narrow = cli("show", run.id, env={"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "50"}).stdout
    assert "each:0" in narrow
    assert "0 is even" not in narrow

    short = tree.draw(run.status(), outline(cluster.tsumugi, run), height=6)
    assert len(short) == 6
    assert "4 lines hidden" in short[-2]


def test_show_has_progress_and_subflows(cli, cluster):
    run = cli.start("copy", [gate := unique()])
    eventually(lambda: run.node("main").progress)
    assert "━" * 15 + "─" * 5 + "  3/4" in cli("show", run.id).stdout
    cluster.kit.open(gate)

    run = cli.start("nested")
    reaches(
        cluster.tsumugi.run(reaches(run, "inner", "WAITING").child_run_id), "approve", "WAITING"
    )
    assert "   └─ ◐ approve" in cli("show", run.id).stdout


def test_users_text_stays_text_and_secrets_stay_hidden(cli):
    message = "[/b][red]:smile: \x1b]0;title\x07\x9b2J redis://me:hunter2@host"
    run = cli.start("fragile", {"message": message}, "--group", "\x1b[2J")
    settle(run)
    for arguments in ["show", run.id], ["show", run.id, "--node", "risky"], ["runs"]:
        shown = cli(*arguments).stdout
        assert r"[/b][red]:smile: \x1b]0;title\x07\x9b2J" in shown
        for text in shown, cli(*arguments, "--json").stdout:
            assert not any(part in text for part in ("\x1b", "\x07", "\x9b", "hunter2"))
    run = cli.start("greet", {"name": "Ann", "password": "hunter2"})
    assert '"password": "**********"' in cli("show", run.id).stdout


def test_graphs_of_a_flow_and_of_a_run(cli):
    assert "n0 --> n1" in cli("graph", "greet").stdout
    run = cli.start("greet", {"name": "Ann"})
    settle(run)
    assert r"second\necho\nCOMPLETED" in cli("graph", run.id, "--format", "dot").stdout
    picture = ElementTree.fromstring(cli("graph", run.id, "--format", "svg").stdout)
    assert "COMPLETED" in "".join(picture.itertext())
    assert [node["id"] for node in cli.json("graph", run.id)["statuses"]] == ["first", "second"]


def test_schedules_are_listed(cli, cluster):
    cluster.approval.upsert_schedule("leap", cron="0 0 29 2 *", tz="Asia/Tokyo")
    assert rows(cli("schedules"))[1].startswith("approval leap 0 0 29 2 * Asia/Tokyo")
    assert [schedule["id"] for schedule in cli.json("schedules", "approval")] == ["leap"]
    assert cli.json("schedules", "greet") == []


def test_pause_holds_nodes_until_unpause(cli):
    cli("pause", "odd")
    run = cli.start("odd", [1])
    reaches(run, "main", "SCHEDULED")
    cli("unpause", "odd")
    assert settle(run).state == "COMPLETED"
