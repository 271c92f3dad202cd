"""Completes a run with a client that openapi-python-client has generated.

Usage: run_generated_client.py URL
The server must have the configuration of examples/support, and no `auth`.
"""

import sys

from runlog_client import Client
from runlog_client.api.default import get_run, read_events, start_run
from runlog_client.models import (
    ErrorResponse,
    GetRunRequest,
    Priority,
    ReadEventsRequest,
    StartRunRequest,
)

client = Client(sys.argv[1])
request = StartRunRequest(
    agent="support", input_={"task": "Where is order A1?"}, priority=Priority.HIGH, wait_ms=60_000
)
run = start_run.sync(client=client, body=request).run
assert (run.status, run.priority) == ("success", Priority.HIGH), run
events = read_events.sync(client=client, body=ReadEventsRequest(run_id=run.run_id)).events
assert events[-1].data["value"] == run.outcome.value, events[-1]
error = get_run.sync(client=client, body=GetRunRequest(run_id="none"))
assert isinstance(error, ErrorResponse) and error.error.code == "NOT_FOUND", error
print(run.outcome.value["text"])
