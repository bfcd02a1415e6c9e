"""CI runs no benchmark, so what one needs of Space's internals is checked here."""

from contextlib import ExitStack
from unittest import mock

from benchmarks import egress
from space.rpc.gateway import Drop, LocalGatewayClient


def test_the_egress_benchmarks_link_takes_the_place_of_a_real_sandboxs(monkeypatch):
    server, process = mock.MagicMock(), mock.create_autospec(LocalGatewayClient, instance=True)
    server.client.create.return_value.__enter__.return_value.id = "real"
    for name in ("network", "NetworkNamespace"):
        monkeypatch.setattr(egress, name, mock.create_autospec(getattr(egress, name)))
    monkeypatch.setattr(
        LocalGatewayClient, "open", mock.create_autospec(LocalGatewayClient.open, return_value=process)
    )
    with ExitStack() as held:
        egress.link_to_gateway(server, held)
    assert [name for name, _, _ in process.method_calls] == ["call", "introduce", "close"]
    process.call.assert_called_once_with(Drop("real"))
    assert process.introduce.call_args.args[0].sandbox_id == "real"
