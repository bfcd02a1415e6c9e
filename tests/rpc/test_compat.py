"""What the files client sends, as the first release's agent reads it. tests/upgrade runs that agent."""

import asyncio
from unittest import mock

import pytest

from space.rpc.agent.files import FilesClient

PRIVILEGED = {"is_privileged": True, "with_details": True}


def request_of(call, **options):
    agent = mock.Mock(**{"open_resumable.side_effect": ConnectionError})
    with pytest.raises(ConnectionError):
        asyncio.run(call(FilesClient(agent, **options)))
    return agent.open_resumable.call_args.args[0]


@pytest.mark.parametrize(
    ("call", "name", "privileged_name"),
    [
        (lambda files: files.stat("a"), "describe", "inspect"),
        (lambda files: files.list_directory("a", 1), "list_directory", "inspect_all"),
        (lambda files: files.write("a", None, parents=True, mode=0o600), "write", "put"),
        (lambda files: files.make_directory("a"), "make_directory", "put_directory"),
        (lambda files: files.rename("a", "b"), "rename", "move"),
        (lambda files: files.remove("a", True), "remove", "remove"),
        (lambda files: files.set_permissions("a", mode=0o600), "permit", "permit"),
    ],
)
def test_a_call_has_the_name_that_an_old_agent_knows(call, name, privileged_name):
    requests = [request_of(call), request_of(call, **PRIVILEGED)]
    assert [request["call"] for request in requests] == [name, privileged_name]
    assert not any("version" in request for request in requests)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (lambda files: files.stat("a"), {"with_details": True}),
        (lambda files: files.write("a", None, only_new=True), {}),
        (lambda files: files.write("a", None, append=True), PRIVILEGED),
        (lambda files: files.make_directory("a", mode=0o700), {}),
        (lambda files: files.unpack("a", None, parents_mode=0o700), {}),
        (lambda files: files.unpack("a", None, is_layer=True), {}),
    ],
)
def test_an_option_that_an_old_agent_would_ignore_needs_version_2(call, options):
    assert request_of(call, **options)["version"] == 2


@pytest.mark.parametrize(
    ("call", "options", "version"),
    [
        (lambda files: files.list_directory("a", 1, after="b"), {}, 3),
        (lambda files: files.list_directory("a", 1, after="b"), PRIVILEGED, 3),
        (lambda files: files.pack("a", exclude=["b"]).__aenter__(), {}, 3),
        (lambda files: files.pack("a", gitignore=True).__aenter__(), {}, 3),
        (lambda files: files.write("~/a", None), {}, 3),
        (lambda files: files.rename("a", "~user"), {}, 3),
        (lambda files: files.rename("a", "b", only_new=True), {}, 3),
        (lambda files: files.pack("a").__aenter__(), {}, None),
        (lambda files: files.stat("~$draft.docx"), {}, None),
        (lambda files: files.stat("~/a"), PRIVILEGED, None),
    ],
)
def test_pages_exclusions_and_home_directories_need_version_3(call, options, version):
    assert request_of(call, **options).get("version") == version


@pytest.mark.parametrize(
    ("options", "path", "is_atomic"),
    [
        ({}, "/etc/file", True),
        ({}, "sys/file", True),
        ({}, "/system/file", True),
        ({}, "//tmp/../proc/sys/vm/swappiness", False),
        ({"cwd": "/sys"}, "kernel/file", False),
        ({"root": "/volume"}, "/sys/file", True),
    ],
)
def test_an_old_agent_is_asked_to_replace_all_but_the_kernels_files(options, path, is_atomic):
    assert (
        request_of(lambda files: files.write(path, None), **PRIVILEGED, **options)["is_atomic"] == is_atomic
    )
