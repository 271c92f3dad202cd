"""A client on stock gRPC stubs, without the SDK: `python client.py HOST:PORT TEXT`."""

import json
import sys
import time
import uuid

import grpc
from runlog.v1.agent_pb2 import PutAgentRequest
from runlog.v1.engine_pb2_grpc import EngineStub
from runlog.v1.log_pb2 import WatchRunRequest
from runlog.v1.run_pb2 import GetRunRequest, StartRunRequest

AGENT = "{name: counter, algorithm: external, tools: [count_words]}"


def follow(engine: EngineStub, run_id: str) -> None:
    """Prints each event once, across any broken connection, until the run ends."""
    request = WatchRunRequest(run_id=run_id)
    while True:
        try:
            for response in engine.WatchRun(request):
                for event in response.events:
                    print(event.seq, event.type, file=sys.stderr)
                    request.from_seq = event.seq + 1
            return
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            time.sleep(0.5)


def main(address: str, text: str) -> int:
    with grpc.insecure_channel(address) as channel:
        engine = EngineStub(channel)
        engine.PutAgent(PutAgentRequest(definition=AGENT))
        # With an id of our own, the start is safe to repeat.
        run_id, arguments = str(uuid.uuid4()), json.dumps({"text": text})
        engine.StartRun(StartRunRequest(agent="counter", run_id=run_id, input=arguments))
        follow(engine, run_id)
        outcome = engine.GetRun(GetRunRequest(run_id=run_id)).run.outcome
    print(outcome.reason or outcome.value)
    return 0 if outcome.kind == "success" else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
