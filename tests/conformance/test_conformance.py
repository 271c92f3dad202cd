"""What the durable functions of every SDK must do. README.md describes the workers."""

import os
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator

import pytest
import runlog

from cluster import TIMEOUT_S, TYPESCRIPT_BUILD, WORKER_COMMANDS, Cluster, wait_until

AT_MOST_ONCE_STEPS = ["reserve", "pack", "notify", "bill", "ship"]
ALL_DONE = dict.fromkeys([*AT_MOST_ONCE_STEPS, "label", "ask"], "done")
LEASE_TTL_S = 2
# For each point of a kill: the steps whose results may not have committed by then.
KILL_POINTS = {
    "reserve": {"reserve"},
    "after-reserve": {"reserve"},
    "after-ask": set(),
    "pack": {"pack"},
    "label": {"pack"},
    "after-pack": {"pack"},
    "notify": {"notify"},
    "after-notify": set(),
    "after-sleep": set(),
    "bill": {"bill"},
    "after-bill": set(),
    "ship": {"ship"},
    "after-ship": {"ship"},
}


@pytest.fixture(params=WORKER_COMMANDS)
def cluster(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Cluster]:
    may_skip = request.param == "typescript" and "RUNLOG_TEST_FORBID_SKIPS" not in os.environ
    if may_skip and not TYPESCRIPT_BUILD.exists():
        pytest.skip("sdk/typescript/develop has not been run")
    # The path of the server's Unix socket must be short.
    cluster = Cluster(tmp_path_factory.mktemp("c"), WORKER_COMMANDS[request.param])
    try:
        yield cluster
        cluster.check_store()
    finally:
        cluster.close()


def count_events(run: runlog.Run, event_type: str) -> int:
    return len(list(run.history(types=[event_type])))


def start_until_signal(cluster: Cluster, function: str, input: object = None) -> runlog.Run:
    run = cluster.client.start(function, input)
    wait_until(lambda: count_events(run, "acme.waiting"))
    return run


def stop_worker(worker: subprocess.Popen[str]) -> None:
    worker.terminate()
    assert worker.wait(TIMEOUT_S) == 0


@pytest.mark.parametrize("point", KILL_POINTS)
def test_a_kill_repeats_no_effect_and_no_model_call(cluster: Cluster, point: str) -> None:
    (cluster.directory / f"crash-{point}").touch()
    worker = cluster.start_worker()
    run = cluster.client.start("pipeline")
    assert worker.wait(TIMEOUT_S) == -signal.SIGKILL
    cluster.start_worker()

    results = run.result().unwrap()
    unknown = {name for name, result in results.items() if result == "OutcomeUnknown"}
    assert results == ALL_DONE | dict.fromkeys(unknown, "OutcomeUnknown")
    assert unknown <= KILL_POINTS[point]
    assert point not in AT_MOST_ONCE_STEPS or point in unknown
    counts = Counter(cluster.read_effects())
    for name in AT_MOST_ONCE_STEPS:
        # The kill in `label` may come between the start of `pack` and its effect.
        assert counts[name] in ((0, 1) if (point, name) == ("label", "pack") else (1,)), name
    assert counts["label"] in {"label": (2,), "pack": (1, 2), "after-pack": (1, 2)}.get(point, (1,))
    assert [count_events(run, f"aaa.llm.{kind}") for kind in ("requested", "completed")] == [1, 1]


def test_a_blocked_runtime_keeps_its_lease(cluster: Cluster) -> None:
    cluster.start_worker()
    run = cluster.client.start("block", {"seconds": 3 * LEASE_TTL_S + 1})
    assert run.result().unwrap() == "done"
    assert count_events(run, "aaa.tool.started") == 1


@pytest.mark.parametrize("step", ["reserve", "notify"])
def test_a_call_outlives_a_restart_of_the_server(cluster: Cluster, step: str) -> None:
    hold = cluster.directory / f"hold-{step}"
    hold.touch()
    cluster.start_worker()
    run = cluster.client.start("pipeline")
    wait_until(lambda: step in cluster.read_effects())
    cluster.server.kill()
    cluster.server.wait()
    hold.unlink()
    cluster.start_server()
    assert run.result().unwrap() == ALL_DONE
    assert set(Counter(cluster.read_effects()).values()) == {1}


def test_a_drain_finishes_the_step_in_flight(cluster: Cluster) -> None:
    hold = cluster.directory / "hold-reserve"
    hold.touch()
    worker = cluster.start_worker()
    run = cluster.client.start("pipeline")
    wait_until(cluster.read_effects)
    worker.terminate()
    workers = cluster.client.list_workers
    wait_until(lambda: any(w.leases and not w.accepting for w in workers().workers))
    hold.unlink()
    assert worker.wait(TIMEOUT_S) == 0
    assert cluster.read_effects() == ["reserve"]
    cluster.start_worker()
    assert run.result().unwrap() == ALL_DONE


def test_another_worker_replays_a_waiting_run(cluster: Cluster) -> None:
    first_worker = cluster.start_worker()
    run = start_until_signal(cluster, "order")
    cluster.start_worker()
    first_worker.kill()
    first_worker.wait()
    run.signal("acme.go")
    assert run.result().unwrap() == ["done", "done"]
    assert cluster.read_effects() == ["charge", "ship"]
    assert count_events(run, "acme.waiting") == 1


def test_changed_code_parks_the_run_until_the_change_is_guarded(cluster: Cluster) -> None:
    worker = cluster.start_worker()
    run = start_until_signal(cluster, "order")
    stop_worker(worker)

    worker = cluster.start_worker("changed")
    run.signal("acme.go")
    wait_until(lambda: list(cluster.client.list_parked("aaa.algo.order")))
    (parked,) = cluster.client.list_parked("aaa.algo.order")
    assert parked.run_id == run.id
    assert all(word in parked.error for word in ("LogMismatch", "charge", "reserve"))
    assert cluster.read_effects() == ["charge"]
    stop_worker(worker)

    cluster.start_worker("guarded")
    assert run.result().unwrap() == ["done", "done"]
    start_until_signal(cluster, "order")
    assert cluster.read_effects() == ["charge", "ship", "reserve"]


# Debug builds take several CPU seconds for this.
@pytest.mark.timeout(300)
def test_large_payloads_survive_a_replay(cluster: Cluster) -> None:
    # Each is over the 1 MiB of inline JSON, and the step's result over the 4 MiB of a message.
    text = "é" * 1_100_000
    worker = cluster.start_worker()
    run = start_until_signal(cluster, "enlarge", {"text": text})
    stop_worker(worker)
    cluster.start_worker()
    run.signal("acme.go", {"text": text})
    assert run.result().unwrap() == 3 * len(text)
    assert next(run.history(types=["aaa.tool.completed"])).data["result"] == 2 * text
