"""Times each feature through each interface, at a usual size and at ten times that size."""

import argparse
import gc
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from features import AGENTS, ALL_INTERFACES, FEATURES, Feature, Server, wait_until
from inputs import collect_strings
from interfaces import Cli, Grpc, Http, Interface, PythonSdk, TypeScriptSdk
from python_app import build_app

SOURCE_DIRECTORY = Path(__file__).parent
MAX_TRIAL_COUNT = 5
"""A cell is the best of this many trials, or of those that start within `CELL_DURATION_S`."""
CELL_DURATION_S = 0.15
RUST_CASES = "tool_loop,durable,large_results,children,session,memory,stored_runs"


def start_process(stack: ExitStack, command: Sequence[Any], **options: Any) -> Any:
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.kill)
    return process


def read_cpu_seconds(pid: int) -> float:
    # This is the value of `clock_getcpuclockid(pid)` on Linux.
    return time.clock_gettime(~pid << 3 | 2)


def measure_cell(
    server: Server, server_pid: int, feature: Feature, size: int, name: str, interface: Interface
) -> tuple[float, float]:
    """Returns the duration and the server's CPU time, in seconds."""
    trials: list[tuple[float, float]] = []
    deadline = time.monotonic() + CELL_DURATION_S
    while not trials or (len(trials) < MAX_TRIAL_COUNT and time.monotonic() < deadline):
        case = feature.build_case(server, size, name)
        # Otherwise the collector would traverse the inputs of all cases during the trial.
        gc.freeze()
        initial_cpu_s = read_cpu_seconds(server_pid)
        duration_s, responses = interface.execute(case)
        trials.append((duration_s, read_cpu_seconds(server_pid) - initial_cpu_s))
        if case.read_effects:
            responses = case.read_effects()
        elif case.join_chunks and name != "CLI":
            responses = case.join_chunks(responses)
        if missing := collect_strings(case.expected) - collect_strings(responses):
            raise SystemExit(
                f"{feature.description.format(size)}, {name}: {len(missing)} strings such as "
                f"{missing.pop()[:200]!r} are missing from {str(responses)[:1000]}"
            )
    return min(trial[0] for trial in trials), min(trial[1] for trial in trials)


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{1 if seconds < 0.01 else 0}f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"{title}\n")
    for cells in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def measure_features(executable: Path, features: Sequence[Feature]) -> None:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = directory / "server.log"
        command = [executable, "serve", "--listen", "127.0.0.1:0", "--data", directory / "data"]
        log_file = stack.enter_context(log.open("w"))
        options = {"cwd": SOURCE_DIRECTORY, "stdout": log_file, "stderr": log_file}
        process = start_process(stack, command, **options)
        wait_until(lambda: "listening on " in log.read_text() or process.poll() is not None)
        if process.returncode is not None:
            raise SystemExit(log.read_text())
        url = log.read_text().partition("listening on ")[2].split()[0]
        server = Server(url.removeprefix("http://"))
        for name, fields in AGENTS.items():
            server.call("PutAgent", definition=json.dumps({"name": name, **fields}))
        command = ["node", SOURCE_DIRECTORY / "driver.mts", url]
        driver = start_process(stack, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        driver.stdout.readline()
        interfaces: dict[str, Interface] = {
            "gRPC": Grpc(server.address, directory),
            "HTTP": Http(server.address),
            "CLI": Cli(executable, url),
            "Python": PythonSdk(stack.enter_context(build_app(url)).client),
            "TypeScript": TypeScriptSdk(driver, "native"),
            "TypeScript, fetch": TypeScriptSdk(driver, "fetch"),
        }
        tables: list[list[list[str]]] = [[], []]
        for feature in features:
            sizes = [feature.size, 10 * feature.size]
            cells: dict[str, list[tuple[float, float]]] = {name: [] for name in ALL_INTERFACES}
            # A smaller size goes first, since a listing also has the data of earlier cases.
            for size in sizes:
                for name in feature.interfaces:
                    cells[name].append(
                        measure_cell(server, process.pid, feature, size, name, interfaces[name])
                    )
            title = feature.description.format(" / ".join(f"{size:,}" for size in sizes))
            for index, rows in enumerate(tables):
                values = ([format_milliseconds(v[index]) for v in cell] for cell in cells.values())
                rows.append([title, *map(" / ".join, values)])
    for title, rows in zip(["Time", "The server's CPU time"], tables, strict=True):
        print_table(f"{title} in ms, at each size:", ["Feature", *ALL_INTERFACES], rows)


def measure_rust_sdk(executable: Path) -> None:
    command = [str(executable), "bench", "scaling", "--size", "20", "--only", RUST_CASES]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    keys = ["sizes", "time_us", "server_cpu_us", "client_cpu_us"]
    rows = [
        [name, case["unit"], *(" / ".join(f"{value:,.0f}" for value in case[key]) for key in keys)]
        for name, case in report["scaling"].items()
    ]
    header = ["Case", "Unit", "Sizes", "Time", "The server's CPU time", "The SDK's CPU time"]
    print_table("The Rust SDK, from `runlog bench scaling`, in µs per unit:", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for features, or `Rust`")
    arguments = parser.parse_args()
    if features := [item for item in FEATURES if re.search(arguments.only, item.description)]:
        measure_features(arguments.executable, features)
    if re.search(arguments.only, "Rust"):
        measure_rust_sdk(arguments.executable)


if __name__ == "__main__":
    main()
