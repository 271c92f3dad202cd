"""A worker of a server or a cluster: `python worker.py HOST:PORT`."""

import sys

import runlog

# Without an argument, RUNLOG_SERVER names the servers.
app = runlog.App(sys.argv[1:])


@app.tool
def count_words(text: str) -> int:
    """Counts the words of a text."""
    return len(text.split())


@app.function
async def counter(ctx: runlog.Context, text: str) -> dict[str, int]:
    return {"words": await ctx.call(count_words, text)}


if __name__ == "__main__":
    app.serve()
