"""A support desk with a customer and a supervisor in the conversation: `python helpdesk.py`."""

from dataclasses import dataclass

import runlog
from runlog import events

app = runlog.App()


@dataclass
class Resolution:
    resolved: bool
    reply: str


@app.tool  # runlog.yaml has the rule that large refunds need approval.
def refund(order: str, amount: float) -> str:
    """Refunds an order."""
    print(f"bank: refunding {amount:.2f} for {order}")
    return f"Refunded {amount:.2f}"


# `demo` replies from replies.yaml. With OPENAI_API_KEY set, try a model such as openai/gpt-6.1-sol.
app.agent(
    "helpdesk",
    model="demo/any",
    system="You handle complaints. Ask the customer for anything that you need to know.",
    tools=[refund],
    ask_user={"expiry_s": 7 * 86_400},
    on_busy="enqueue",
    output_schema=Resolution,
)


def wait_for_question(turn: runlog.Run) -> None:
    """The turn can wait like this for a week, with no worker."""
    for event in turn.events():
        if isinstance(question := event.payload, events.QuestionAsked):
            print(f"agent: {question.question}", *question.choices)
            return


def wait_for_approval(turn: runlog.Run) -> None:
    next(event for event in turn.events() if event.type == "aaa.approval.requested")


def review_refund(session: runlog.Session) -> None:
    """What a supervisor's inbox would do."""
    for approval in session.approvals():
        print(f"supervisor: {approval.user} is owed 120, not {approval.arguments['amount']}")
        run = app.client.attach(approval.run_id)
        run.approve(approval.call_id, {**approval.arguments, "amount": 120})


def print_reply(turn: runlog.Run) -> None:
    outcome = turn.result()
    if outcome.kind == "success":
        print(f"agent: {Resolution(**outcome.output).reply}")
    else:
        print(f"({outcome.reason})")


def main() -> None:
    session = app.client.open_session("helpdesk", user="ann")
    first_turn = session.send("My parcel never came.")
    wait_for_question(first_turn)
    session.send("A1")  # The next message answers the question.
    wait_for_approval(first_turn)

    # The customer keeps typing while the refund waits for a supervisor.
    session.submit("Send it to my card, please.", on_busy="steer")  # Joins this turn.
    follow_up = session.submit("And about my other order...")  # Waits for its own turn.
    review_refund(session)
    print_reply(first_turn)

    second_turn = follow_up.turn()
    wait_for_question(second_turn)
    last_turn = session.send("Never mind, it has just arrived.", on_busy="interrupt")
    print_reply(second_turn)
    print_reply(last_turn)


if __name__ == "__main__":
    with app:
        main()
