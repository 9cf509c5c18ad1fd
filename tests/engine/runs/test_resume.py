from collections import Counter

import pytest

from celery_tsumugi import Args, InvalidStateError, NodeNotFoundError, ResultExpiredError, context
from tests.support.cluster import states
from tests.support.races import during_commit


class Script:
    """A task that fails in the nodes named in `broken`, and spawns what `spawns` says."""

    def __init__(self, rig):
        self.rig, self.broken, self.spawns, self.keys = rig, set(), {}, {}
        self.ran = Counter()

        @rig.task
        def task(_=None):
            node = context()
            self.ran[node.node_id] += 1
            self.keys.setdefault(node.node_id, set()).add(node.idempotency_key)
            if node.node_id in self.broken:
                raise ValueError
            for key in self.spawns.get(node.node_id, ""):
                node.spawn(key, task)

        self.task = task

    def start(self, flow, *broken, **options):
        self.broken = set(broken)
        run = flow.start(**options)
        self.rig.drain()
        return run

    def resume(self, run, *broken, **options):
        """Gives the nodes that ran."""
        self.broken, self.ran = set(broken), Counter()
        run.resume(**options)
        self.rig.drain()
        assert set(self.ran.values()) <= {1}
        assert run.status().counts == Counter(states(run).values())
        return set(self.ran)


@pytest.fixture
def s(rig):
    return Script(rig)


@pytest.fixture
def backup(rig, s):
    @rig.flow
    def backup(f):
        lock = f.node("lock", s.task)
        copy = f.node("copy", s.task, after=[lock])
        verify = f.node("verify", s.task, after=[lock, copy])
        f.node("alert", s.task, after=[copy], trigger="failure")
        f.node("unlock", s.task, after=[verify], trigger="finally")

    return backup


def test_completed_nodes_are_kept_and_a_handler_runs_again_only_for_a_new_failure(s, backup):
    run = s.start(backup, "copy")
    assert s.resume(run, "copy") == {"copy", "alert", "unlock"}
    assert s.resume(run) == {"copy", "verify", "unlock"}
    assert set(states(run).values()) == {"COMPLETED"}
    assert [a.outcome for a in run.node("copy").history] == ["failed", "failed", "completed"]
    assert {len(keys) for keys in s.keys.values()} == {1}


def test_only_a_failed_run_resumes_plainly(s, backup):
    run = s.start(backup)
    with pytest.raises(InvalidStateError, match="COMPLETED"):
        run.resume()
    with pytest.raises(NodeNotFoundError, match="did you mean 'copy'"):
        run.resume(from_node="cpy")
    with pytest.raises(NodeNotFoundError, match="'copy' would redo all below it"):
        run.resume(from_node="copy:1")


def test_from_node_redoes_all_downstream_from_scratch(s, backup):
    s.spawns = {"copy": "ab", "copy:a": "x"}
    run = s.start(backup)
    s.spawns = {"copy": "a"}
    assert s.resume(run, from_node="copy") == {"copy", "copy:a", "verify", "unlock"}
    assert [node for node in states(run) if ":" in node] == ["copy:a"]
    assert {node: len(s.keys[node]) for node in ("lock", "copy", "copy:a")} == {
        "lock": 1,
        "copy": 2,
        "copy:a": 2,
    }


def test_a_parent_whose_spawned_child_failed_is_not_executed_again(s, backup):
    s.spawns = {"copy": "ab", "copy:a": "xy"}
    run = s.start(backup, "copy:a:y")
    assert s.resume(run) == {"copy:a:y", "verify", "unlock"}


def test_the_budget_and_the_deadline_are_new(rig):
    run = rig.start(rig.boom, max_attempts=2, deadline=100)
    rig.pass_time(500)
    run.resume()
    rig.pass_time(50)
    assert (run.node("main").attempts, run.status().error.partition("\n")[0]) == (
        4,
        "RuntimeError: boom",
    )


@pytest.fixture
def mapping(rig, s):
    listings = []

    @rig.flow
    def mapping(f):
        each = f.fan_out(
            "each", s.task, over=lambda i, d: listings.append(1) or range(3), max_failures=None
        )
        f.node("report", s.task, after=[each])
        f.node("other", s.task)

    mapping.listings = listings
    return mapping


def test_failed_children_run_again_unless_a_kept_node_used_the_summary(s, mapping):
    assert s.resume(s.start(mapping, "each:1", "report")) == {"each:1", "report"}
    assert s.resume(s.start(mapping, "each:1", "other")) == {"other"}
    assert mapping.listings == [1, 1]


def test_naming_a_fan_out_redoes_its_failed_children_or_else_all(s, mapping):
    run = s.start(mapping, "each:1")
    assert s.resume(run, from_node="each") == {"each:1", "report"}
    assert (run.status().failed_children, run.node("each").result.failed) == (0, 0)
    assert s.resume(run, from_node="each") == {"each:0", "each:1", "each:2", "report"}


def test_from_node_gives_a_new_subflow(rig, s, backup):
    @rig.flow
    def outer(f):
        f.subflow("sub", backup)

    run = s.start(outer, "verify")
    first = run.node("sub").child_run_id
    assert (s.resume(run), run.node("sub").child_run_id) == ({"verify", "unlock"}, first)
    assert s.resume(run, from_node="sub") == {"lock", "copy", "verify", "unlock"}
    assert run.node("sub").child_run_id != first


def test_a_resumed_run_joins_the_back_of_its_group(rig):
    first, _, _ = (rig.tsumugi.start(rig.echo, Args(n), group="g") for n in range(3))
    rig.claim().fail()
    first.resume()
    rig.drain()
    assert rig.calls == [1, 2, 0]


def test_race_two_resumes(rig, s, backup):
    run = s.start(backup, "copy")
    during_commit(rig, run.resume)
    with pytest.raises(InvalidStateError, match="RUNNING"):
        run.resume()
    assert (rig.queued, run.status().resumes) == (["copy"], 1)


def test_race_resume_against_deletion(rig, s, backup):
    run = s.start(backup, "copy")
    rig.clock.now += 8 * 86400
    during_commit(rig, rig.fire_timers)
    with pytest.raises(ResultExpiredError):
        run.resume()
    assert (rig.queued, rig.timers) == ([], {})


def test_race_deletion_against_resume(rig, s, backup):
    run = s.start(backup, "copy")
    rig.clock.now += 8 * 86400
    during_commit(rig, lambda: s.resume(run))
    rig.commit(lambda draft: draft.timers.wake(draft.records.run(run.id).ref))
    assert set(states(run).values()) == {"COMPLETED"}


def test_race_a_late_report_from_before_a_resume(rig):
    run = rig.start(rig.echo)
    zombie = rig.twin().claim()
    rig.pass_time(31)
    run.resume()
    zombie.succeed("stale")
    attempt = rig.claim()
    zombie.fail()
    attempt.succeed("fresh")
    assert run.wait(0) == "fresh"
