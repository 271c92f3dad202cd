"""Where calls go: the configured servers, or a child process on the embedded store."""

from __future__ import annotations

import atexit
import os
import subprocess
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypedDict

from . import _native
from ._serialization import Duration, convert_to_milliseconds
from .errors import RunlogError

StrPath = str | os.PathLike[str]


class ConnectionOptions(TypedDict, total=False):
    """The default of each but `user` and `retry_timeout` is the variable `RUNLOG_<NAME>`."""

    data: StrPath
    """The directory of the embedded store. The default is `./.runlog`."""
    config: StrPath
    """The configuration file of the embedded store. The default is `./runlog.yaml`, if any."""
    token: str
    tenant: str
    user: str
    """Confines the client to this user's runs."""
    ca_cert: StrPath
    """The certificate authority to trust instead of the system's, as a PEM file."""
    retry_timeout: Duration
    """For how long a call is retried while the server is unavailable. The default is a minute."""


@dataclass(frozen=True)
class Identity:
    """The metadata of each request."""

    token: str | None
    tenant: str | None
    user: str | None
    trace: tuple[str, str] | None = None


def find_executable() -> Path:
    """The `runlog` executable that was installed with this package."""
    for file in metadata.files("runlog-agents") or ():
        if file.name == "runlog":
            return Path(file.locate())
    raise RunlogError("the runlog executable is missing: reinstall runlog-agents")


class EmbeddedServer:
    """`runlog embed`, which exits when its standard input closes, and so with this process."""

    def __init__(self, arguments: Sequence[StrPath], working_directory: Path) -> None:
        self.process = subprocess.Popen(
            [find_executable(), "embed", *arguments],
            cwd=working_directory,
            env={name: value for name, value in os.environ.items() if name != "RUNLOG_SERVER"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            # Ctrl-c must not stop the server before this process has drained.
            start_new_session=True,
        )
        assert self.process.stdin
        assert self.process.stdout
        self.input, self.output = self.process.stdin, self.process.stdout
        self._command_lock = threading.Lock()
        self.url = self.read_reply()
        if not self.url.startswith("unix://"):
            message = self.url + self.output.read().decode(errors="replace")
            self.stop()
            raise RunlogError(message or f"runlog exited with status {self.process.returncode}")

    def read_reply(self) -> str:
        return self.output.readline().decode(errors="replace").strip()

    def skip_time(self, max_ms: int | None = None) -> int | None:
        """Unless work is in progress, moves the clock to the next timer, by at most `max_ms`.

        Returns the skipped milliseconds, or `None` if there is neither work nor time to skip.
        """
        with self._command_lock:
            self.input.write(f"skip-time {'' if max_ms is None else max_ms}\n".encode())
            reply = self.read_reply()
        if not reply:
            raise RunlogError(f"runlog exited with status {self.process.wait()}")
        return None if reply == "idle" else int(reply.removeprefix("busy "))

    def stop(self) -> None:
        """Waits for the calls in flight, unless it is interrupted."""
        try:
            self.process.terminate()
            self.process.wait()
        finally:
            self.close_pipes()

    def close_pipes(self) -> None:
        self.input.close()
        self.output.close()


class Connection:
    """Connects at its first use, and again after `close` or a fork."""

    def __init__(self, server: str | Sequence[str] | None, options: ConnectionOptions) -> None:
        if unknown := options.keys() - ConnectionOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.store_arguments: list[StrPath] = []
        if "data" in options:
            self.store_arguments += ["--data", options["data"]]
        if "config" in options:
            self.store_arguments += ["--config", options["config"]]
        if server and self.store_arguments:
            raise ValueError("`data` and `config` are for the embedded store, not for `server`")
        if not server and "data" not in options:
            server = os.environ.get("RUNLOG_SERVER")
        self.urls = (
            (server.split(",") if isinstance(server, str) else list(server)) if server else []
        )
        self.identity = Identity(
            token=(options.get("token") or os.environ.get("RUNLOG_TOKEN", "")).strip() or None,
            tenant=options.get("tenant") or os.environ.get("RUNLOG_TENANT") or None,
            user=options.get("user"),
        )
        ca_cert = options.get("ca_cert") or os.environ.get("RUNLOG_CA_CERT")
        self._ca_pem = Path(ca_cert).read_bytes() if ca_cert and self.urls else None
        self._retry_timeout_ms = convert_to_milliseconds(
            options.get("retry_timeout", 60), "retry_timeout"
        )
        self._working_directory = Path.cwd()
        self._lock = threading.Lock()
        self._client: _native.Client | None = None
        self.embedded_server: EmbeddedServer | None = None
        _connections.add(self)

    @property
    def is_embedded(self) -> bool:
        return not self.urls

    def get_client(self, identity: Identity) -> _native.Client:
        with self._lock:
            client = self._client = self._client or self._create_client()
        return client.with_identity(identity.token, identity.tenant, identity.user, identity.trace)

    def _create_client(self) -> _native.Client:
        urls = self.urls
        if self.is_embedded:
            self.embedded_server = EmbeddedServer(self.store_arguments, self._working_directory)
            self._stop_server = weakref.finalize(self, self.embedded_server.stop)
            # Its own exit handler could run before the apps have drained.
            self._stop_server.atexit = False
            urls = [self.embedded_server.url]
        return _native.Client(urls, self._ca_pem, self._retry_timeout_ms)

    def close(self, *, drain: bool = True) -> None:
        with self._lock:
            self._client = None
            if self.embedded_server:
                if not drain:
                    self.embedded_server.close_pipes()
                self.embedded_server = None
                self._stop_server()

    def forget_parent_process(self) -> None:
        self._lock = threading.Lock()
        # Dropping it would use a runtime whose threads were not forked.
        _inherited_clients.append(self._client)
        self._client = None
        if self.embedded_server:
            self._stop_server.detach()
            self.embedded_server.close_pipes()
            self.embedded_server = None


def _close_connections() -> None:
    for connection in list(_connections):
        connection.close()


def _reset_after_fork() -> None:
    for connection in _connections:
        connection.forget_parent_process()


_connections = weakref.WeakSet[Connection]()
_inherited_clients: list[_native.Client | None] = []
atexit.register(_close_connections)
os.register_at_fork(after_in_child=_reset_after_fork)
