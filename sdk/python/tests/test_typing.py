"""mypy checks this module: what the API returns has the types that users expect."""

from typing import Any, assert_type

import runlog
from runlog.testing import Kit


def count_words(text: str) -> int:
    return len(text.split())


async def split_words(text: str) -> list[str]:
    return text.split()


def test_results_have_the_types_of_their_functions(app: runlog.App) -> None:
    app.tool(count_words)

    @app.function
    async def child(ctx: runlog.Context) -> float:
        return 0.5

    @app.function(agents=[child])
    async def parent(ctx: runlog.Context, text: str) -> list[object]:
        return [
            assert_type(await ctx.step("count", count_words, text), int),
            assert_type(await ctx.step("split", split_words, text, at_least_once=True), list[str]),
            assert_type(await ctx.call(count_words, text=text), int),
            assert_type(await ctx.call("count_words", text=text), Any),
            assert_type(await ctx.child(child), float),
            assert_type(ctx.record("name", str), str),
        ]

    with Kit(app) as kit:
        outcome = assert_type(kit.run(parent, "a b", max_steps=9), runlog.Outcome)
    assert outcome.unwrap() == [2, ["a", "b"], 2, 2, 0.5, ""]
