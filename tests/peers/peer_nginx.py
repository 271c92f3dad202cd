"""nginx as a plain proxy for the streams of `runlog bench streams`: the floor for a token.

Token `n` of a stream is the text of `n`, and is due at a time known to the provider and the
watcher. nginx parses and stores nothing, and forwards each token at once.
"""

import itertools
import multiprocessing
import os
import re
import resource
import select
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass

from measure import Job, compute_percentiles, read_process_cpu_seconds, write_report
from servers import LOOPBACK, find_free_ports, run_process

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections {connection_count}; }}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen {host}:{port} backlog={connection_count};
    location / {{
      proxy_pass http://{host}:{provider_port};
      proxy_http_version 1.1;
      proxy_buffering off;
    }}
  }}
}}
"""
RESPONSE_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
EVENT = (
    b'data: {"id":"chatcmpl-bench","object":"chat.completion.chunk","created":0,"model":"m",'
    b'"choices":[{"index":0,"delta":{"content":"%d "},"finish_reason":null}]}\n\n'
)
TOKEN_PATTERN = re.compile(rb'"content":"(\d+) "')
MIN_SLEEP_SECONDS = 0.001


@dataclass(frozen=True)
class Schedule:
    stream_count: int
    token_count: int
    interval: float
    start_time: float

    def compute_due_time(self, stream: int, token: int) -> float:
        return self.start_time + self.interval * (token + stream / self.stream_count)


def accept_streams(
    listener: socket.socket, stream_count: int
) -> Iterator[tuple[int, socket.socket]]:
    """Yields each stream's index, which is its request's path, and its socket."""
    for _ in range(stream_count):
        connection, _address = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream = int(connection.recv(4096).split()[1][1:])
        connection.sendall(RESPONSE_HEAD)
        yield stream, connection


def serve_streams(listener: socket.socket, schedule: Schedule) -> None:
    connections = sorted(accept_streams(listener, schedule.stream_count))
    for token in range(schedule.token_count):
        event = EVENT % token
        chunk = b"%x\r\n%s\r\n" % (len(event), event)
        for stream, connection in connections:
            if (delay := schedule.compute_due_time(stream, token) - time.monotonic()) > 0:
                time.sleep(max(delay, MIN_SLEEP_SECONDS))
            connection.sendall(chunk)
    for _, connection in connections:
        connection.sendall(b"0\r\n\r\n")


def open_stream(port: int, stream: int) -> socket.socket:
    """Sends the request for `stream`. Waits about five seconds for nginx to listen."""
    for attempt in itertools.count():
        try:
            connection = socket.create_connection((LOOPBACK, port))
            break
        except ConnectionRefusedError:
            if attempt == 100:
                raise
            time.sleep(0.05)
    # With HTTP/1.0, the body is not chunked.
    connection.sendall(b"GET /%d HTTP/1.0\r\n\r\n" % stream)
    return connection


def watch_streams(connections: list[socket.socket], schedule: Schedule) -> list[float]:
    """Reads each stream to its last token, and returns every token's delay in seconds."""
    streams = {connection.fileno(): stream for stream, connection in enumerate(connections)}
    next_tokens, partial_events = [0] * len(connections), [b""] * len(connections)
    delays: list[float] = []
    with select.epoll() as poller:
        for descriptor in streams:
            poller.register(descriptor, select.EPOLLIN)
        while len(delays) < schedule.stream_count * schedule.token_count:
            for descriptor, _ in poller.poll():
                stream, data, now = (
                    streams[descriptor],
                    os.read(descriptor, 65536),
                    time.monotonic(),
                )
                if not data:
                    raise ConnectionError(f"stream {stream} ended at token {next_tokens[stream]}")
                events, _, partial_events[stream] = (partial_events[stream] + data).rpartition(
                    b"\n\n"
                )
                for token in map(int, TOKEN_PATTERN.findall(events)):
                    if token != next_tokens[stream]:
                        raise ValueError(f"stream {stream} skipped or repeated at token {token}")
                    delays.append(now - schedule.compute_due_time(stream, token))
                    next_tokens[stream] += 1
                if next_tokens[stream] == schedule.token_count:
                    poller.unregister(descriptor)
    return delays


def main(job: Job) -> None:
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not nginx:
        raise SystemExit("nginx is not on PATH: install it, on Debian with `apt install nginx`")
    stream_count, rate = int(job.settings["streams"]), int(job.settings["rate"])
    if min(stream_count, rate) < 1:
        raise SystemExit("--set streams and --set rate must be 1 or more")
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    listener = socket.create_server((LOOPBACK, 0), backlog=stream_count)
    (port,) = find_free_ports(1)
    config = job.data / "nginx.conf"
    config.write_text(
        CONFIG.format(
            connection_count=3 * stream_count + 64,
            host=LOOPBACK,
            port=port,
            provider_port=listener.getsockname()[1],
        )
    )
    # The margin is for opening the connections.
    start_time = time.monotonic() + 2 + stream_count / 1000
    schedule = Schedule(stream_count, rate * job.seconds, 1 / rate, start_time)
    context = multiprocessing.get_context("fork")
    context.Process(target=serve_streams, args=(listener, schedule), daemon=True).start()
    with run_process([nginx, "-p", job.data, "-c", config, "-e", "stderr"]) as server:
        connections = [open_stream(port, stream) for stream in range(stream_count)]
        time.sleep(max(0, start_time - time.monotonic()))
        initial_cpu_seconds = read_process_cpu_seconds([server.pid])[server.pid]
        delays = watch_streams(connections, schedule)
        cpu_seconds = read_process_cpu_seconds([server.pid])[server.pid] - initial_cpu_seconds
    report = {
        "streams": stream_count,
        "rate": rate,
        "seconds": job.seconds,
        "server_cpu_us_per_token": round(cpu_seconds * 1e6 / len(delays), 1),
        "tokens": len(delays),
        **compute_percentiles(delays),
    }
    version = subprocess.check_output([nginx, "-v"], stderr=subprocess.STDOUT, text=True)
    write_report(job, ok=True, streams=report, versions={"nginx": version.split("/")[1].strip()})


if __name__ == "__main__":
    main(Job.from_argv())
