"""The command that describes one sandbox."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import typer

from space.cli import options
from space.cli.command_names import length_of_time
from space.cli.lookup import id_of, open_http
from space.cli.output import local_time, print_json, print_table
from space.cli.sandboxes import One
from space.client import history
from space.client.http import Http
from space.client.sandbox_info import SandboxInfo
from space.client.sandboxes import path_of
from space.client.sync.location import is_synced
from space.client.transport import finish
from space.model.errors import NotFound, SpaceError

app = typer.Typer()

_FROM_THE_API = ("conditions", "volume_mounts", "idle_timeout", "idle_action")


@app.command()
def info(sandbox: One, as_json: options.Json = False) -> None:
    """Describe a sandbox: its state, size, volumes, ports and what runs in it. It is not woken."""
    sandbox_id = id_of(sandbox)
    with open_http() as http:
        body = finish(http.call("GET", path_of(sandbox_id)))
        found = asdict(SandboxInfo.from_json(body)) | {name: body[name] for name in _FROM_THE_API}
        found |= _network(http, sandbox_id) | _counts(http, sandbox_id, body["conditions"])
    if as_json:
        print_json(found)
    else:
        print_table([(f"{name}:", text) for name, text in _rows(found) if text])


def _network(http: Http, sandbox_id: str) -> dict[str, Any]:
    path, policy = path_of(sandbox_id), None
    with suppress(NotFound):
        policy = finish(http.call("GET", f"{path}/network-policy"))
    ports = finish(http.call("GET", f"{path}/ports"))["exposures"]
    shown = [{name: each[name] for name in ("port", "url", "visibility")} for each in ports]
    return {"network_policy": policy, "ports": shown}


def _counts(http: Http, sandbox_id: str, conditions: list[dict[str, Any]]) -> dict[str, int | None]:
    """A count is None if the key may not see it, or the guest cannot tell it."""
    running = background = None
    # On a host that is short of memory, the question would wait for the guest, or wake it.
    if not any(each["condition_type"] == "memory_pressure" for each in conditions):
        with suppress(SpaceError):
            running = len(finish(history.list_commands(http, sandbox_id, running=True)))
            background = len(finish(history.list_background(http, sandbox_id, wake=False)))
    return {"running_commands": running, "background_processes": background}


def _rows(found: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    yield "ID", found["id"]
    yield "Name", found["name"]
    yield "State", found["state"]
    yield "Failure", found["failure"]
    for condition in found["conditions"]:
        if condition["condition_type"] in ("queued", "memory_pressure", "limits_enforced"):
            yield "Note", condition["message"]
    yield "Template", f"{found['template']} ({found['template_digest']})"
    yield "Runtime", f"{found['runtime']} ({found['isolation']})"
    yield "Node", found["node"]
    yield "Size", _size(found["effective_resources"])
    yield "Size at next start", _size(found["pending_resources"])
    yield "Created", local_time(found["created_at"])
    if found["idle_action"]:
        idle_s = float(found["idle_timeout"].removesuffix("s"))
        yield "When idle", f"{found['idle_action']} after {length_of_time(idle_s)}"
    yield "Expires", local_time(found["expires_at"])
    yield "Network", _policy_summary(found["network_policy"])
    for port in found["ports"]:
        yield "Port", f"{port['port']} {port['url']} ({port['visibility']})"
    for mount in found["volume_mounts"]:
        yield "Volume", f"{mount['volume']}:{mount['mount']}:{mount['permissions']}"
    for mount in found["host_mounts"]:
        yield "Live directory", f"{mount['host_path']}:{mount['mount']}:{mount['permissions']}"
    yield "Synced", "with this machine; see `space sync`" if is_synced(found["id"]) else None
    for key, value in found["metadata"].items():
        yield "Metadata", f"{key}={value}"
    for name in ("running_commands", "background_processes"):
        yield name.replace("_", " ").capitalize(), None if found[name] is None else str(found[name])


def _size(resources: dict[str, int] | None) -> str | None:
    return (
        "{vcpu} vCPU, {memory_mib} MiB memory, {disk_mib} MiB disk".format(**resources) if resources else None
    )


def _policy_summary(policy: dict[str, Any] | None) -> str:
    egress = (policy or {}).get("egress") or {}
    if egress.get("default_action") == "allow":
        return "the internet; see `space egress show`"
    return (
        "some destinations; see `space egress show`"
        if egress.get("allow") or egress.get("profiles")
        else "none"
    )
