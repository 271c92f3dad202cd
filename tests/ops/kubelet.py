"""Runs a rendered pod's containers as processes.

The arguments, variables and files are the pod's. Only paths and addresses are remapped: each mount
path to a directory, each port to a free loopback port, and the Service's name to `localhost`.
"""

import base64
import re
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

from support import RUNLOG, Json, check_health, find_free_port, run_command, run_in_background


class Pod:
    def __init__(self, spec: Json, resources: dict[str, Json], directory: Path) -> None:
        self.spec, self.resources, self.directory = spec, resources, directory
        self.container = spec["containers"][0]
        self.log = directory / "log"
        self.ports = {
            item["containerPort"]: find_free_port() for item in self.container.get("ports", [])
        }
        self.replacements = {
            f"0.0.0.0:{container_port}": f"127.0.0.1:{host_port}"
            for container_port, host_port in self.ports.items()
        }
        for container in spec["containers"] + spec.get("initContainers", []):
            for mount in container["volumeMounts"]:
                self.replacements[mount["mountPath"]] = str(directory / mount["name"])
        self.write_volumes()

    def get_entries(self, kind: str, name: str) -> dict[str, str]:
        data = self.resources[f"{kind}/{name}"]["data"]
        if kind == "Secret":
            return {key: base64.b64decode(value).decode() for key, value in data.items()}
        return data

    def write_volumes(self) -> None:
        """Writes or updates the files of each volume."""
        for volume in self.spec["volumes"]:
            directory = self.directory / volume["name"]
            directory.mkdir(parents=True, exist_ok=True)
            if source := volume.get("configMap"):
                entries = self.get_entries("ConfigMap", source["name"])
            elif source := volume.get("secret"):
                entries = self.get_entries("Secret", source["secretName"])
            else:
                continue
            for item in source.get("items", [{"key": key, "path": key} for key in entries]):
                (directory / item["path"]).write_text(self.remap_paths(entries[item["key"]]))

    def remap_paths(self, text: str) -> str:
        pattern = "|".join(rf"(?<![\w+]){re.escape(original)}\b" for original in self.replacements)
        return re.sub(pattern, lambda match: self.replacements[match[0]], text)

    def map_service(self, service: Json, server: "Pod") -> None:
        """Maps the address of `service` to the pod `server`."""
        port = service["spec"]["ports"][0]
        name = f"{service['metadata']['name']}.default.svc:{port['port']}"
        self.replacements[name] = f"localhost:{server.get_port(port['targetPort'])}"

    def get_port(self, name: str) -> int:
        ports = self.container["ports"]
        return next(self.ports[item["containerPort"]] for item in ports if item["name"] == name)

    def build_command(self, container: Json) -> list[str]:
        arguments = [self.remap_paths(argument) for argument in container.get("command", [])] or [
            str(RUNLOG)
        ]
        return arguments + [self.remap_paths(argument) for argument in container.get("args", [])]

    def build_environment(self) -> dict[str, str]:
        def resolve_value(variable: Json) -> str:
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                return self.get_entries("Secret", source["name"])[source["key"]]
            return self.remap_paths(variable["value"])

        return {variable["name"]: resolve_value(variable) for variable in self.container["env"]}

    def start_init_container(self) -> AbstractContextManager[subprocess.Popen[bytes]]:
        return run_in_background(self.build_command(self.spec["initContainers"][0]), self.log)

    def start(self) -> AbstractContextManager[subprocess.Popen[bytes]]:
        return run_in_background(
            self.build_command(self.container), self.log, self.build_environment()
        )

    def run_to_completion(self, **variables: str) -> str:
        return run_command(
            *self.build_command(self.container), env=self.build_environment() | variables
        )

    def run_probe(self, kind: str) -> str:
        probe = self.container[f"{kind}Probe"]["grpc"]
        return check_health(self.ports[probe["port"]], probe["service"])
