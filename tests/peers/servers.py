"""Starting and stopping the servers that peers need."""

import asyncio
import ctypes
import fcntl
import glob
import os
import pwd
import shutil
import signal
import socket
import struct
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from measure import Job, measure_directory_bytes

T = TypeVar("T")
LOOPBACK = "127.0.0.1"


def restrict_to_loopback() -> None:
    """Moves this process, and its future children, to a network that has only loopback."""
    new_net, new_user, set_flags, up = 0x40000000, 0x10000000, 0x8914, 1  # Linux constants
    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(new_net | (new_user if uid else 0)):
        raise SystemExit(f"cannot create a network namespace: {os.strerror(ctypes.get_errno())}")
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def find_free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [s.getsockname()[1] for s in sockets]


def output(*argv: str | Path) -> str:
    return subprocess.check_output(argv, text=True).strip()


@contextmanager
def run_process(
    argv: Sequence[str | Path],
    stop: int = signal.SIGKILL,
    **options: Any,  # noqa: ANN401 (those of Popen)
) -> Iterator[subprocess.Popen[bytes]]:
    """A child process that ends with the block. Its data is thrown away, hence the default."""
    child = subprocess.Popen(argv, **options)
    try:
        yield child
    finally:
        child.send_signal(stop)
        try:
            child.wait(10)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


async def retry_until_ready(
    attempt: Callable[[], Awaitable[T]], *children: subprocess.Popen[bytes]
) -> T:
    """Repeats `attempt` until it stops raising, a child exits, or a minute has passed."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return await attempt()
        except Exception:
            if time.monotonic() > deadline or any(c.poll() is not None for c in children):
                raise
            await asyncio.sleep(0.2)


@dataclass(frozen=True)
class Postgres:
    url: str
    version: str
    stored_bytes: Callable[[], int]


def _find_postgres_directory() -> Path:
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    if debian := sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")):
        return Path(debian[-1]).parent
    raise SystemExit("no PostgreSQL server found: install it, or put initdb on PATH")


@asynccontextmanager
async def run_postgres(job: Job) -> AsyncIterator[Postgres]:
    """A fresh cluster with stock settings, reachable only through a private Unix socket."""
    tools, home = _find_postgres_directory(), job.data / "pg"
    home.mkdir(mode=0o700)
    owner: dict[str, Any] = {}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root
        nobody = pwd.getpwnam("nobody")
        job.data.chmod(0o711)
        os.chown(home, nobody.pw_uid, nobody.pw_gid)
        owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    initdb: list[str | Path] = [tools / "initdb", "-D", home, "-U", "peer", "-A", "trust"]
    await asyncio.to_thread(subprocess.run, initdb, check=True, stdout=subprocess.DEVNULL, **owner)
    settings = {
        "listen_addresses": "",
        "unix_socket_directories": home,
        "log_min_messages": "fatal",
        "fsync": "on",
        "synchronous_commit": "on" if job.fsync else "off",
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with run_process([tools / "postgres", "-D", home, *flags], signal.SIGQUIT, **owner) as server:

        async def check_connection() -> None:
            if (home / "postmaster.pid").read_text().split()[-1] != "ready":
                raise ConnectionError("PostgreSQL is not ready")

        await retry_until_ready(check_connection, server)
        yield Postgres(
            url=f"postgresql://peer@/postgres?host={quote(str(home))}",
            version=output(tools / "postgres", "--version").split()[2],
            stored_bytes=lambda: measure_directory_bytes(home / "base"),
        )
