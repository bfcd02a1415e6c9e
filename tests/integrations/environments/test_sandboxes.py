"""A project of one service on the shared server. `inspect_ai` has the rest, with builds and Docker."""

import asyncio

import pytest

from space import AsyncClient, NotFound, OperationFailed
from space.integrations.environments import load_compose, prepare


def run(server, directory, keys, use):
    async def main():
        project = load_compose([{"services": {"a": {"image": "space/base", **keys}}}], directory=directory)
        async with AsyncClient(server.url, server.api_key) as client:
            running = await (await prepare(client, project)).start(client, metadata={"test": directory.name})
            try:
                await use(running.services["a"])
            finally:
                await running.delete()

    try:
        asyncio.run(main())
    finally:
        assert {each.state for each in server.client.list(metadata={"test": directory.name})} <= {"deleted"}


def test_a_service_is_healthy_and_has_its_settings(server, tmp_path):
    async def use(service):
        assert await service.read("made") == b"user x\n"
        with pytest.raises(PermissionError):
            await service.write("/etc/new", "")
        assert (await service.run(["pwd"], cwd="/root")).stdout == "/root\n"
        assert "Permission denied" in (await service.run(["ls"], cwd="/root")).stderr
        longest = ["x" * 131_000] * 10
        result = await service.run(["printf", "%s", *longest, "end"], max_output_bytes=4)
        assert (result.stdout, result.truncated) == ("xend", True)
        assert (await service.run(["true", *longest, *longest[:1]])).exit_code == 126

    keys = {"user": "user", "working_dir": "/tmp", "environment": ["A=x"]}
    keys |= {"command": "sh -c 'sleep 1; echo $$USER $$A >made'", "healthcheck": {"test": "test -s made"}}
    run(server, tmp_path, keys, use)


def test_a_service_that_fails_leaves_no_sandbox(server, tmp_path):
    keys = {"command": "sh -c 'echo why; exit 4'", "healthcheck": {"test": "false"}}
    with pytest.raises(OperationFailed, match="a exited with code 4: why"):
        run(server, tmp_path, keys, None)


def test_a_template_is_found_by_tag_or_digest(server):
    templates = server.client.templates
    base = templates.get("base")
    assert templates.get(f"base@{base.digest[:19]}") == templates.get("base:latest") == base
    assert (base.user, base.entrypoint, base.env is None) == ("root", [], False)
    for missing in ("base:other", "absent", "registry.test/absent:1"):
        with pytest.raises(NotFound):
            templates.get(missing)


def test_a_read_only_key_gets_no_variables_of_a_template(api, organization):
    with api.http_with(organization.key("read-only")["key"]) as reader:
        seen = [
            http.get("/v1/templates/base").json()["variants"][0]["env"]
            for http in (reader, organization.http)
        ]
    assert [each is None for each in seen] == [True, False]
