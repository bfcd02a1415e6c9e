from unittest import mock

import pytest

from space.gateway.masking import Mask
from space.gateway.requests import Guard
from space.gateway.sandbox import Refused


def screen(name, value):
    guard = Guard(mock.Mock(), mock.Mock(), mock.Mock(), is_verified=True)
    return guard.screen([(name, value)], Mask([b"a-secret-value"]))


@pytest.mark.parametrize("name", [b"grpc-encoding", b"Grpc-Encoding", b"GRPC-ENCODING"])
def test_compressed_grpc_is_refused_however_its_header_is_written(name):
    assert screen(name, b"identity") == ([(name, b"identity")], False)
    for value in (b"gzip", b"GZIP"):
        with pytest.raises(Refused) as refused:
            screen(name, value)
        assert "cannot be masked" in refused.value.decision.reason
