"""Failures of `runsc checkpoint`, in the form that gVisor's `pkg/state` prints them."""

import asyncio

import pytest

from space.linux.commands import ToolFailed
from space.model.errors import HostError
from space.worker.runtimes.gvisor import checkpoint

STACK = "goroutine 15 [running]:\ngvisor.dev/gvisor/pkg/state.safely.func1()\n\tpkg/state/state.go:309\n"


def encoding_error(cause):
    said = f'checkpoint failed: checkpointing container "sandbox": encoding error: {cause}:\n'
    return f'{said}{STACK}\nfor object tcp.segment{{data:"hunter2"}}:\n{STACK}'


def save(failures):
    async def attempt():
        if not failures:
            return "saved"
        error = ToolFailed("runsc checkpoint failed")
        error.output = failures.pop(0)
        raise error

    return asyncio.run(checkpoint.with_retries(attempt))


def test_an_encoding_error_that_passes_costs_only_a_line_in_the_log(caplog):
    assert save([encoding_error("index out of range")] * (checkpoint.ATTEMPTS - 1)) == "saved"
    assert "index out of range" in caplog.text
    assert "hunter2" not in caplog.text


def test_one_that_lasts_is_named_without_the_stack_or_the_guests_data():
    with pytest.raises(HostError, match=r"in 3 attempts: index out of range$"):
        save([encoding_error("index out of range")] * checkpoint.ATTEMPTS)


def test_a_deleted_file_is_named_at_once():
    with pytest.raises(checkpoint.HoldsDeletedFile) as held:
        save([encoding_error('gofer.dentry("root/log").beforeSave: deleted')])
    assert held.value.path == "root/log"


def test_any_other_failure_is_not_tried_again():
    with pytest.raises(ToolFailed):
        save(["the container is not running"])
