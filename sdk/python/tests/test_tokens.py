"""The merging of previews with delta events."""

import asyncio
import threading

import runlog
from runlog import v1
from runlog._tokens import TokenDecoder


def decode_steps(*steps: tuple[int | None, str]) -> list[str]:
    """Each step is a preview at an offset, or else a delta event. `!` stands for a reset."""
    decoder, tokens = TokenDecoder(), list[runlog.Token]()
    for offset, text in steps:
        if offset is None:
            data = {"request": "a", "attempt": 1, "text": text}
            tokens += decoder.decode_event(v1.Event(type="aaa.llm.delta", data=data))
        else:
            preview = v1.Preview(request="a", attempt=1, kind="text", offset=offset, text=text)
            tokens += decoder.decode_preview(preview)
    return [token.text or "!" for token in tokens]


def test_overlapping_previews_and_deltas_yield_each_fragment_once():
    before_reconnection = [(0, "é1"), (3, "é2"), (None, "é1"), (3, "é3")]
    after_reconnection = [(0, "é2"), (3, "é3é4"), (None, "é2é3é4é5")]
    assert decode_steps(*before_reconnection, *after_reconnection) == ["é1", "é2", "é3", "é4", "é5"]


def test_logged_text_replaces_a_preview_that_differs():
    texts = decode_steps((None, "a"), (0, "lost"), (None, "b"), (0, "c"))
    assert texts == ["a", "lost", "!", "ab", "c"]


def test_an_erased_run_has_no_tokens(app, runlog_kit):
    app.agent("greeter", model="test/m", stream=True)
    kit = runlog_kit(app, replies=["Hello."])
    run = kit.start("greeter", "Greet.")
    assert kit.wait(run).text == "Hello."
    kit.client.erase_run(run.id)
    assert list(run.tokens()) == []


def test_tokens_arrive_in_more_fragments_than_the_log_has(app, runlog_kit):
    should_stop = threading.Event()

    @app.provider("counter")
    async def reply(call: runlog.ModelCall) -> str:
        text = ""
        while not should_stop.is_set():
            call.push_text(fragment := f"{len(text)} ")
            text += fragment
            await asyncio.sleep(0.01)
        return text

    app.agent("counter", model="counter/m", stream=True)
    run, texts = runlog_kit(app).start("counter", "Count."), list[str]()
    for token in run.tokens():
        texts.append(token.text)
        if len(texts) > len(list(run.history(types=["aaa.llm.delta"]))):
            should_stop.set()
    assert "".join(texts) == run.result().text
