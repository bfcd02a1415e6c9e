import asyncio
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
from pydantic import ValidationError
from starlette.datastructures import Headers

from space.api.e2b.app import E2b
from space.api.e2b.envd import auth, transfers
from space.api.e2b.management.builds import StartBuild
from space.api.e2b.management.creation import ForkRequest
from space.control.services import tokens
from space.model.errors import InvalidRequest, RateLimited, Unauthorized


def test_a_fork_has_at_most_20_copies():
    assert ForkRequest.model_validate({"count": 20})
    with pytest.raises(ValidationError, match=r"count\s+.*less than or equal to 20"):
        ForkRequest.model_validate({"count": 21})


def test_a_build_has_at_most_1000_steps():
    step = {"type": "RUN", "args": ["true"]}
    assert StartBuild.model_validate({"steps": [step] * 1000})
    with pytest.raises(ValidationError, match=r"steps\s+.*at most 1000"):
        StartBuild.model_validate({"steps": [step] * 1001})


def test_an_upload_holds_only_so_many_files(monkeypatch):
    async def files_in(request):
        for name in "abc":
            yield f"/{name}", None

    monkeypatch.setattr(transfers, "MAX_LISTED_FILES", 2)
    monkeypatch.setattr(transfers.uploads, "files_in", files_in)
    monkeypatch.setattr(transfers.entries, "path_of", str)
    envd = SimpleNamespace(path=str, files=mock.AsyncMock())
    with pytest.raises(InvalidRequest, match="one upload may hold 2 files"):
        asyncio.run(transfers.upload(envd, SimpleNamespace(headers=Headers())))
    assert [call.args[0] for call in envd.files.write.await_args_list] == ["/a", "/b"]


def test_only_so_many_signed_urls_wait_for_their_search(monkeypatch):
    monkeypatch.setattr(tokens, "_MAX_SEARCHES", 2)
    monkeypatch.setattr(tokens.url_signers, "list_valid", mock.AsyncMock(return_value=[]))
    service = tokens.TokenService(SimpleNamespace(connection=nullcontext, keyring=mock.Mock()))
    request = SimpleNamespace(method="GET", query_params={"signature": "v1_" + "A" * 43})

    async def search_in_vain(named=None):
        with pytest.raises(Unauthorized, match="invalid signature"):
            await auth._verify_signature(service, request, named)

    async def check():
        async with service._search_lock:
            waiting = asyncio.gather(search_in_vain(), search_in_vain())
            await asyncio.sleep(0)
            with pytest.raises(RateLimited, match="2 signed URLs are being checked"):
                await auth._verify_signature(service, request, None)
            await search_in_vain(named="sbx_1")  # One that names its sandbox does not wait.
        await waiting
        await search_in_vain()

    asyncio.run(check())


@pytest.mark.parametrize(
    ("path", "content_type", "is_stream"),
    [
        ("/process.Process/Start", "application/connect+json", True),
        ("/process.Process/Start", "application/json", False),
        ("/process.Process/SendInput", "application/connect+json", False),
        ("/sandboxes", "application/connect+json", False),
    ],
)
def test_only_a_streaming_call_leaves_its_values_to_be_counted_by_message(path, content_type, is_stream):
    assert E2b.is_connect_stream(path, Headers({"content-type": content_type})) is is_stream
