"""Programs on the embedded store: kills, ctrl-c, forks, and several processes."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import runlog
from runlog._connection import find_executable

EXAMPLES = Path(__file__).parents[3] / "examples/python"

PIPELINE = """
    def do_step(name):
        while sys.argv[1] == "serve" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            time.sleep(0.02)
        log_effect(name)
        while name == "second" and not os.path.exists("continue"):
            time.sleep(0.02)
        return name

    @app.function
    async def pipeline(ctx):
        results = [await ctx.step("first", do_step, "first")]
        try:
            results += await asyncio.gather(ctx.step("second", do_step, "second"))
        except runlog.OutcomeUnknownError:
            results.append("unknown")
        return " ".join([*results, await ctx.step("third", do_step, "third")])

    if sys.argv[1] == "sync":
        print(app.run_sync(pipeline, run_id="r").text)
    elif sys.argv[1] == "async":
        print(asyncio.run(app.run(pipeline, run_id="r")).text)
    else:
        app.start_sync(pipeline, run_id="r")
        app.serve()
"""


def wait_until_draining(scripts):
    with runlog.Client() as client:
        workers = client.list_workers
        scripts.wait_until(lambda: any(w.leases and not w.accepting for w in workers().workers))


def test_a_killed_program_continues_when_it_is_run_again(scripts):
    process = scripts.start(PIPELINE, "sync")
    scripts.wait_for_effect("second")
    process.kill()
    # The pipes close only when the embedded server has exited too.
    process.communicate(timeout=60)
    assert scripts.run(PIPELINE, "sync")[0] == "first unknown third"
    assert scripts.run(PIPELINE, "async") == ("first unknown third", "")
    assert scripts.read_effects() == ["first", "second", "third"]


@pytest.mark.parametrize(
    ("mode", "signal_number"),
    [("sync", signal.SIGINT), ("async", signal.SIGINT), ("serve", signal.SIGTERM)],
)
def test_an_interrupt_drains_the_step_in_flight(scripts, mode, signal_number):
    process = scripts.start(PIPELINE, mode)
    scripts.wait_for_effect("second")
    os.killpg(process.pid, signal_number)
    assert "waiting for 1 calls in flight" in process.stderr.readline()
    wait_until_draining(scripts)
    Path("continue").touch()
    process.communicate(timeout=60)
    assert process.returncode == (0 if mode == "serve" else -signal.SIGINT)
    assert scripts.read_effects() == ["first", "second"]
    assert scripts.run(PIPELINE, "sync")[0] == "first second third"
    assert scripts.read_effects() == ["first", "second", "third"]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_second_interrupt_stops_the_drain(scripts, mode):
    process = scripts.start(
        "app = runlog.App(grace=600)\n" + PIPELINE.replace("\n    ", "\n"), mode
    )
    scripts.wait_for_effect("second")
    process.send_signal(signal.SIGINT)
    assert "calls in flight" in process.stderr.readline()
    wait_until_draining(scripts)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT


def test_the_command_line_and_other_programs_share_the_store(scripts):
    holder = scripts.start(PIPELINE, "sync")
    scripts.wait_for_effect("second")
    assert b'"run_id":"r"' in subprocess.check_output([find_executable(), "runs", "--json"])
    with runlog.Client() as client:
        assert client.attach("r").get_state().status == "running"
        Path("continue").touch()
        assert holder.communicate(timeout=60)[0].strip() == "first second third"
        assert client.attach("r").result().text == "first second third"


def test_a_forked_process_uses_the_app(scripts):
    source = """
        import multiprocessing

        @app.function
        async def double(ctx, number: int):
            return await ctx.step("double", lambda: number * 2)

        def run_double(number):
            log_effect(app.run_sync(double, {"number": number}).value)
            app.close()

        app.run_sync(double, {"number": 1})
        app.close()
        assert list(app.client.list_runs())
        child = multiprocessing.get_context("fork").Process(target=run_double, args=[2])
        child.start()
        child.join()
        run_double(3)
    """
    scripts.run(source)
    assert scripts.read_effects() == ["4", "6"]


def test_importing_and_declaring_start_nothing(scripts):
    source = """
        import threading

        @app.tool
        def count_words(text: str) -> int: ...

        print(threading.active_count(), os.path.exists(".runlog"), "pytest" in sys.modules)
    """
    assert scripts.run(source) == ("1 False False", "")


def test_a_bad_configuration_file_raises_with_its_message(app):
    Path("runlog.yaml").write_text("provders: {}")
    with pytest.raises(runlog.RunlogError, match="provders"):
        app.run_sync("support", "Hi.")


@pytest.mark.parametrize(
    ("script", "expected"),
    [("support.py", "Order A1 has been refunded."), ("onboarding.py", "Welcome")],
)
def test_the_examples_run_without_a_key(script, expected):
    for name in (script, "runlog.yaml", "replies.yaml"):
        shutil.copy(EXAMPLES / name, name)
    assert expected in subprocess.check_output([sys.executable, script], text=True, timeout=60)


def test_a_run_is_refused_while_the_app_closes(scripts):
    script = """
    is_step_running, may_step_end = asyncio.Event(), asyncio.Event()

    async def wait_for_release():
        is_step_running.set()
        await may_step_end.wait()

    @app.function
    async def wait(ctx):
        await ctx.step("wait", wait_for_release)

    async def start_during_close():
        while all(w.accepting for w in (await app.async_client.list_workers()).workers if w.leases):
            await asyncio.sleep(0.02)
        try:
            await app.start(wait)
        except runlog.RunlogError as error:
            print(error)
        may_step_end.set()

    async def main():
        async with app:
            await app.start(wait)
            await is_step_running.wait()
            task = asyncio.create_task(start_during_close())
        await task
        print((await app.run(wait)).kind)

    asyncio.run(main())
    """
    assert scripts.run(script)[0].splitlines() == ["the app is closing", "success"]
