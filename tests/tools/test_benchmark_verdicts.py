from unittest import mock

import pytest

from benchmarks import egress


@pytest.mark.parametrize(("requests", "bulk", "code"), [(3, 1, 0), (2.9, 1, 1), (3, 0.9, 1)])
def test_the_egress_benchmark_fails_if_any_target_is_missed(monkeypatch, requests, bulk, code):
    routes = [egress.Route(name, None, "", pid) for pid, name in enumerate(("direct", "mitmproxy", "space"))]
    monkeypatch.setattr(egress, "Path", mock.Mock())
    monkeypatch.setattr(egress.host, "resident_mib", lambda *_: 0)
    monkeypatch.setattr(egress, "requests_per_s", lambda route, *_: requests if route is routes[2] else 1)
    monkeypatch.setattr(egress, "bulk_mb_per_s", lambda route, _: bulk if route is routes[2] else 1)
    assert egress.exit_code(egress.measure(routes, [])) == code
