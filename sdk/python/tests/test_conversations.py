"""Questions, corrected arguments, messages during a turn, and typed answers."""

import os
import pty
import select
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import runlog
from runlog._connection import find_executable

HELPDESK = Path(__file__).parents[3] / "examples/python/helpdesk"


def test_the_helpdesk_example_uses_every_feature_in_under_100_lines():
    shutil.copytree(HELPDESK, ".", dirs_exist_ok=True)
    output = subprocess.check_output([sys.executable, "helpdesk.py"], text=True, timeout=120)
    assert output.splitlines() == [
        "agent: Which order was it? A1 B2",
        "supervisor: ann is owed 120, not 250",
        "bank: refunding 120.00 for A1",
        "agent: I have refunded 120.00 to your card.",
        "agent: What is wrong with it?",
        "(a new message interrupted the turn)",
        "agent: Glad that it arrived.",
    ]
    assert len(Path("helpdesk.py").read_text().splitlines()) < 100


def test_a_function_gets_an_answer_or_an_expiry(app, runlog_kit):
    @app.function(ask_user=True)
    async def survey(ctx: runlog.Context) -> list[str]:
        answers = [await ctx.ask_user("Colour?", choices=["red", "blue"])]
        try:
            await ctx.ask_user("Why?", expiry=86_400)
        except runlog.QuestionExpiredError:
            answers.append("expired")
        return answers

    kit = runlog_kit(app)
    run = kit.start(survey)
    kit.wait_for_event(run, "runlog.question.asked")
    [question] = run.questions()
    assert (question.question, question.choices) == ("Colour?", ["red", "blue"])
    run.answer(question.call_id, "blue")
    with pytest.raises(runlog.RpcError, match="was answered already"):
        run.answer(question.call_id, "red")
    assert kit.wait(run).value == ["blue", "expired"]


def test_a_step_runs_with_corrected_arguments_and_the_model_is_told(app, runlog_kit):
    def pay(amount: int) -> int:
        return amount

    @app.function
    async def checkout(ctx: runlog.Context) -> int:
        paid = await ctx.step("pay", pay, 500)
        await ctx.ask("Write a receipt.", model="test/any")
        return paid

    config = {"tools": {"pay": {"requires_approval": "arguments.amount > 100"}}}
    kit = runlog_kit(app, replies=["Paid."], config=config)
    run = kit.start(checkout)
    call_id = kit.wait_for_event(run, "aaa.approval.requested").data["call_id"]
    run.approve(call_id, {"amount": 80})
    assert kit.wait(run).value == 80
    assert '{"amount":80}' in kit.model.requests[0]["messages"][-1]["content"]


def test_an_invalid_answer_has_no_output(app, runlog_kit):
    @dataclass
    class Total:
        amount: int

    app.agent("sums", model="test/any", output_schema=Total, max_repairs=1)
    kit = runlog_kit(app, replies=["seven", '{"amount": 7}', "seven", '{"amount": "7"}'])
    assert kit.run("sums", "Add.").output == {"amount": 7}
    outcome = kit.run("sums", "Add.")
    assert outcome.kind == "no_solution"
    with pytest.raises(runlog.RunFailedError, match="output/amount"):
        _ = outcome.output


class Terminal:
    """A process on a pseudo-terminal."""

    def __init__(self, *arguments: str) -> None:
        self.descriptor, child = pty.openpty()
        self.process = subprocess.Popen(arguments, stdin=child, stdout=child, stderr=child)
        os.close(child)
        self.unread = ""

    def wait_for_text(self, text: str) -> None:
        while text not in self.unread:
            assert select.select([self.descriptor], [], [], 60)[0], self.unread
            self.unread += os.read(self.descriptor, 4096).decode(errors="replace")
        self.unread = self.unread.partition(text)[2]

    def type_line(self, prompt: str, line: str) -> None:
        self.wait_for_text(prompt)
        os.write(self.descriptor, f"{line}\n".encode())


def test_chat_on_a_terminal_answers_corrects_steers_and_interrupts():
    shutil.copy(HELPDESK / "replies.yaml", ".")
    Path("runlog.yaml").write_text("""
        providers: {demo: {api: scripted, script: replies.yaml}}
        tools:
          refund:
            command: [sh, -c, 'cat > paid; until [ -e settled ]; do sleep 0.05; done']
            requires_approval: arguments.amount > 100
    """)
    Path("desk.yaml").write_text(
        "{name: desk, model: demo/any, tools: [refund], ask_user: true, on_busy: enqueue,"
        " output_schema: {type: object}}"
    )
    terminal = Terminal(str(find_executable()), "chat", "desk.yaml")
    with terminal.process as process:
        try:
            terminal.type_line("> ", "My parcel never came.")
            terminal.type_line("Answer: ", "1")
            terminal.type_line("Allow it?", 'e {"order": "A1", "amount": 120}')
            terminal.type_line("approved with", "/steer Send it to my card.")
            terminal.type_line("is queued", "And my other order?")
            terminal.wait_for_text("is queued")
            Path("settled").touch()
            terminal.wait_for_text("I have refunded 120.00")
            terminal.type_line("Answer: ", "/interrupt Never mind.")
            terminal.wait_for_text("Glad that it arrived.")
            assert Path("paid").read_text().strip() == '{"order":"A1","amount":120}'
        finally:
            process.kill()
            os.close(terminal.descriptor)


@pytest.mark.parametrize(("reads_arguments", "expected"), [(True, 80), (False, "InvalidArguments")])
def test_a_step_with_its_own_arguments_never_ignores_a_correction(
    app, runlog_kit, reads_arguments, expected
):
    @app.function
    async def checkout(ctx: runlog.Context) -> object:
        try:
            return await ctx.step(
                "pay",
                lambda: runlog.get_task().arguments["amount"],
                arguments={"amount": 500},
                reads_arguments=reads_arguments,
                requires_approval=True,
            )
        except runlog.ToolError as error:
            return error.type

    kit = runlog_kit(app)
    run = kit.start(checkout)
    run.approve(kit.wait_for_event(run, "aaa.approval.requested").data["call_id"], {"amount": 80})
    assert kit.wait(run).value == expected
