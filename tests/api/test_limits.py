"""A request within its limit goes on to name something that does not exist."""

import base64

import pytest

from space.api.dependencies import wait_s
from space.api.pagination import Paging
from space.model import limits
from space.model.ids import IdKind
from tests.harness.http import refusal


def test_a_cursor_has_a_limit(api):
    def listed(chars):
        return api.http.get("/v1/sandboxes", params={"cursor": "c" * chars})

    assert "did not come from this listing" in listed(limits.MAX_CURSOR_CHARS).text
    refused = listed(limits.MAX_CURSOR_CHARS + 1)
    assert refusal(refused) == (400, "invalid_request", "cursor")
    assert f"at most {limits.MAX_CURSOR_CHARS} characters" in refused.text


@pytest.mark.parametrize("excess", [0, 1])
def test_a_larger_page_is_cut_to_the_limit(excess):
    most = limits.MAX_PAGE_SIZE
    page = Paging("numbers", most + excess, None).page(list(range(most + 1)), str)
    assert (len(page.data), bool(page.next_cursor)) == (most, True)


@pytest.mark.parametrize("asked_s", [limits.MAX_WAIT_S, limits.MAX_WAIT_S + 1, 999_999_999])
def test_a_longer_wait_is_cut_to_the_limit(asked_s):
    assert wait_s(f"wait={asked_s}", limits.DEFAULT_WAIT_S) == limits.MAX_WAIT_S


def test_an_idempotency_key_has_a_limit(api):
    def create(chars):
        headers = {"Idempotency-Key": "k" * chars}
        return api.http.post("/v1/sandboxes", json={"template": "absent"}, headers=headers)

    assert refusal(create(limits.MAX_IDEMPOTENCY_KEY_CHARS))[2] == "template"
    refused = create(limits.MAX_IDEMPOTENCY_KEY_CHARS + 1)
    assert refusal(refused) == (400, "invalid_request", "Idempotency-Key")
    assert f"1 to {limits.MAX_IDEMPOTENCY_KEY_CHARS} printable" in refused.text


def test_a_batchs_content_has_a_limit_in_all(api):
    def write(*sizes):
        entries = [{"path": "it", "data_base64": base64.b64encode(bytes(size)).decode()} for size in sizes]
        return api.http.post(
            f"/v1/sandboxes/{IdKind.SANDBOX.new()}/files:write_batch", json={"entries": entries}
        )

    assert "there is no sandbox" in write(1, limits.MAX_BATCH_FILE_BYTES - 1).text
    refused = write(2, limits.MAX_BATCH_FILE_BYTES - 1)
    assert refusal(refused) == (400, "invalid_request", "data_base64")
    assert "too much data" in refused.text


def test_all_of_metadata_has_a_limit(api):
    def create(metadata):
        return api.http.post("/v1/sandboxes", json={"template": "absent", "metadata": metadata})

    most = {f"{number:02}": "x" * (limits.MAX_METADATA_BYTES // 32 - 2) for number in range(32)}
    assert refusal(create(most))[2] == "template"
    refused = create(most | {"k": ""})
    assert refusal(refused) == (400, "invalid_request", "metadata")
    assert f"at most {limits.MAX_METADATA_BYTES} bytes in all" in refused.text
