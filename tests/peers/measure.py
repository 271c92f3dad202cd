"""The phases, the accounting and the report, shared by every driver."""

import asyncio
import json
import math
import os
import platform
import secrets
import sqlite3
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import workload


@dataclass(frozen=True)
class Job:
    """What `run` asks of a driver."""

    peer: str
    runs: int
    concurrency: int
    turns: int
    latency_runs: int
    long_turns: int
    seconds: int
    fsync: bool
    settings: dict[str, str]
    data: Path
    server: Path

    @staticmethod
    def from_argv() -> "Job":
        job_fields = json.loads(sys.argv[1])
        job_fields |= {"data": Path(job_fields["data"]), "server": Path(job_fields["server"])}
        return Job(**{f.name: job_fields[f.name] for f in fields(Job)})

    def get_choice(self, key: str, *allowed: str) -> str:
        if self.settings[key] not in allowed:
            raise SystemExit(f"--set {key}: must be one of {', '.join(allowed)}")
        return self.settings[key]


@dataclass(frozen=True)
class Peer:
    """A started peer."""

    run: Callable[[str, int], Awaitable[str]]  # (run id, turns) -> the model's final answer
    pids: list[int]  # these processes and their descendants count as the peer
    stored_bytes: Callable[[], int]
    versions: dict[str, str]


@dataclass
class Batch:
    times: list[float] = field(default_factory=list)  # of the runs that were right
    failed: int = 0
    elapsed: float = 0.0
    step_times: list[float] = field(default_factory=list)  # from a step's start to the next one's


def measure_directory_bytes(directory: Path) -> int:
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def measure_sqlite_bytes(path: Path) -> int:
    """The database's size once its write-ahead log is folded in."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(db.execute(query).fetchone()[0])


def read_process_cpu_seconds(roots: list[int]) -> dict[int, float]:
    """CPU seconds by process id, for `roots` and their descendants."""
    stats: dict[int, list[str]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            stats[int(pid)] = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    found = set(roots) & stats.keys()
    while more := {pid for pid, stat in stats.items() if int(stat[1]) in found} - found:
        found |= more
    return {pid: sum(map(int, stats[pid][11:15])) / os.sysconf("SC_CLK_TCK") for pid in found}


def _read_cpu_seconds(peer: Peer) -> float:
    return sum(read_process_cpu_seconds(peer.pids).values())


def _sample_memory(peer: Peer, peak_kib: dict[str, int]) -> None:
    now = dict.fromkeys(peak_kib, 0)
    for pid in read_process_cpu_seconds(peer.pids):
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                name, _, rest = line.partition(":")
                if name in now:
                    now[name] += int(rest.split()[0])
    peak_kib.update({name: max(kib, peak_kib[name]) for name, kib in now.items()})


def compute_percentiles(seconds: list[float]) -> dict[str, float]:
    """Nearest-rank percentiles, in milliseconds."""
    sorted_seconds = sorted(seconds)
    return {
        f"p{p}_ms": round(sorted_seconds[math.ceil(len(sorted_seconds) * p / 100) - 1] * 1e3, 4)
        for p in (50, 99)
        if sorted_seconds
    }


def measure_fdatasync_latency(directory: Path, samples: int, seconds: float) -> dict[str, Any]:
    """Times 4 KiB writes with fdatasync: appended, then over the blocks just written."""
    report: dict[str, Any] = {}
    path, block = directory / "probe", os.urandom(4096)
    with open(path, "wb", buffering=0) as file:
        for mode in ("append", "overwrite"):
            file.seek(0)
            times: list[float] = []
            deadline = time.perf_counter() + seconds
            while len(times) < samples and (start := time.perf_counter()) < deadline:
                file.write(block)
                os.fdatasync(file.fileno())
                times.append(time.perf_counter() - start)
            samples = len(times)
            report[mode] = {"samples": samples, **compute_percentiles(times)}
    path.unlink()
    return report


async def _run_batch(peer: Peer, runs: int, in_flight: int, turns: int, seconds: float) -> Batch:
    """Keeps `in_flight` runs going until `runs` have started or time is up, then drains."""
    batch, tickets, began = Batch(), iter(range(runs)), time.perf_counter()

    async def run_sequentially() -> None:
        for _ in tickets:
            run_id = secrets.token_hex(workload.KEY_CHARS // 2)
            start = time.perf_counter()
            try:
                answer, *step_microseconds = (await peer.run(run_id, turns)).split()
                duration_s = time.perf_counter() - start
                if answer != workload.compute_expected_answer(run_id, turns):
                    raise ValueError(f"wrong answer {answer!r}")
                batch.step_times += [int(text) / 1e6 for text in step_microseconds]
                batch.times.append(duration_s)
            except Exception as error:  # noqa: BLE001 (any error is a failed run)
                batch.failed += 1
                if batch.failed <= 3:
                    print(f"run {run_id} failed: {error!r}", file=sys.stderr)
            if time.perf_counter() - began > seconds:
                return

    await asyncio.gather(*(run_sequentially() for _ in range(in_flight)))
    batch.elapsed = time.perf_counter() - began
    return batch


async def _wait_until_idle(peer: Peer) -> None:
    """Waits, five seconds at most, for the background work of the last phase to end."""
    for _ in range(10):
        before = _read_cpu_seconds(peer)
        await asyncio.sleep(0.5)
        if _read_cpu_seconds(peer) - before < 0.075:
            return


async def _measure_latency(job: Job, peer: Peer) -> dict[str, Any]:
    batch = await _run_batch(peer, job.latency_runs, 1, job.turns, job.seconds)
    step_count = len(batch.times) * workload.count_steps(job.turns)
    return {
        "runs": len(batch.times),
        "failed": batch.failed,
        "ms_per_step": round(sum(batch.times) * 1e3 / step_count, 4) if step_count else None,
        **compute_percentiles(batch.step_times),
    }


async def _measure_throughput(job: Job, peer: Peer) -> dict[str, Any]:
    peak_kib = {"Rss": 0, "Pss": 0}
    stored, cpu = peer.stored_bytes(), _read_cpu_seconds(peer)
    work = asyncio.create_task(_run_batch(peer, job.runs, job.concurrency, job.turns, job.seconds))
    while not work.done():
        await asyncio.wait([work], timeout=2)
        await asyncio.to_thread(_sample_memory, peer, peak_kib)
    batch, cpu = work.result(), _read_cpu_seconds(peer) - cpu
    await _wait_until_idle(peer)
    runs = len(batch.times)
    steps = runs * workload.count_steps(job.turns)
    return {
        "runs": runs,
        "failed": batch.failed,
        "concurrency": job.concurrency,
        "seconds": round(batch.elapsed, 2),
        "steps_per_s": round(steps / batch.elapsed, 1),
        **compute_percentiles(batch.step_times),
        "cpu_ms_per_step": round(cpu * 1e3 / steps, 3) if runs else None,
        "peak_rss_mib": round(peak_kib["Rss"] / 1024),
        "peak_pss_mib": round(peak_kib["Pss"] / 1024),
        "disk_bytes_per_run": (peer.stored_bytes() - stored) // runs if runs else None,
    }


async def _measure_long_run(job: Job, peer: Peer) -> dict[str, Any]:
    batch = await _run_batch(peer, 1, 1, job.long_turns, job.seconds)
    report: dict[str, Any] = {"turns": job.long_turns, "failed": batch.failed}
    if batch.times:
        times, steps = batch.step_times, 2 * (job.long_turns // 10)
        report["seconds"] = round(batch.times[0], 2)
        report["first_tenth_ms_per_step"] = round(sum(times[:steps]) * 1e3 / steps, 4)
        report["last_tenth_ms_per_step"] = round(sum(times[-steps:]) * 1e3 / steps, 4)
    return report


async def measure(job: Job, peer: Peer) -> None:
    """Runs every phase and leaves the report for `run` to print."""
    machine = {"cpus": len(os.sched_getaffinity(0)), "load_before": round(os.getloadavg()[0], 2)}
    disk = measure_fdatasync_latency(job.data, 200, 1)
    warmup_batch = await _run_batch(
        peer, math.ceil(job.runs / 10), job.concurrency, job.turns, job.seconds / 3
    )
    phases = {"warmup": {"runs": len(warmup_batch.times), "failed": warmup_batch.failed}}
    for name, phase, size in [
        ("latency", _measure_latency, job.latency_runs),
        ("throughput", _measure_throughput, job.runs),
        ("long_run", _measure_long_run, job.long_turns),
    ]:
        if size:
            await _wait_until_idle(peer)
            phases[name] = await phase(job, peer)
    write_report(
        job,
        ok=not any(phase["failed"] for phase in phases.values()),
        fsync=job.fsync,
        settings=job.settings,
        steps_per_run=workload.count_steps(job.turns),
        **phases,
        fdatasync=disk,
        machine=machine,
        versions=peer.versions | {"python": platform.python_version()},
    )


def write_report(job: Job, **report: object) -> None:
    (job.data / "result.json").write_text(json.dumps({"peer": job.peer, **report}))
