"""The build backend: maturin, after generating the client and building the `runlog` executable."""

import json
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import get_requires_for_build_wheel, prepare_metadata_for_build_wheel

__all__ = ["build_wheel", "get_requires_for_build_wheel", "prepare_metadata_for_build_wheel"]

# maturin copies this directory into the wheel, and an installer puts its scripts on PATH.
DATA_DIRECTORY = Path("runlog._native.data")


def build_executable(profile: str) -> Path:
    command = ["cargo", "build", "--locked", "--package=runlog", "--bin=runlog"]
    command += [f"--profile={profile}", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    messages = (json.loads(line) for line in output.splitlines())
    return Path(next(message["executable"] for message in messages if message.get("executable")))


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """`config_settings` may name a Cargo `profile`, and a built `executable` to include."""
    from generate import generate_modules

    generate_modules()
    config_settings = config_settings or {}
    profile = config_settings.get("profile", "release")
    executable = config_settings.get("executable") or build_executable(profile)
    arguments = [*maturin.get_maturin_pep517_args(config_settings), f"--profile={profile}"]
    scripts_directory = DATA_DIRECTORY / "scripts"
    scripts_directory.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy(executable, scripts_directory / "runlog")
        settings = {"maturin.build-args": arguments}
        return maturin.build_wheel(wheel_directory, settings, metadata_directory)
    finally:
        shutil.rmtree(DATA_DIRECTORY)
