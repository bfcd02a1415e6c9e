import os
import subprocess
import sys

import pytest

from tools import ROOT


def routes(server, name):
    paths = server.http.get(name).json()["paths"]
    return {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}


def test_the_stable_document_holds_the_stable_routes(api):
    sandbox = "/v1/sandboxes/{sandbox_id}"
    assert routes(api, "/openapi-m1.json") == {
        "POST /v1/sandboxes",
        "GET /v1/sandboxes",
        f"GET {sandbox}",
        f"DELETE {sandbox}",
        f"POST {sandbox}:pause",
        f"POST {sandbox}:suspend",
        f"POST {sandbox}:wake",
        f"POST {sandbox}/commands",
        f"GET {sandbox}/processes",
        f"GET {sandbox}/processes/{{process_id}}",
        f"POST {sandbox}/processes/{{process_id}}:kill",
        f"POST {sandbox}/processes/{{process_id}}:signal",
        "GET /v1/operations/{operation_id}",
        "GET /v1/sessions/{session_id}/events",
    }
    assert routes(api, "/openapi.json") > routes(api, "/openapi-m1.json")


@pytest.mark.parametrize(
    "phases",
    [
        pytest.param("examples,fuzzing", marks=pytest.mark.slow),
        pytest.param("coverage", marks=pytest.mark.exhaustive),
    ],
)
def test_generated_requests_get_documented_answers(own_server, tmp_path, phases):
    (server := own_server).up()
    # Generated commands run in this sandbox. Ending it or putting it to sleep would leave the other
    # routes nothing to do. Generated counts would fill the host, and generated quotas would refuse the rest,
    # so those routes are left out.
    target = server.client.create()
    (tmp_path / "schemathesis.toml").write_text(f"""
        [[operations]]
        exclude-method = "DELETE"
        exclude-path-regex = ":(checkpoint|suspend|pause|set_timeout)$"
        parameters = {{ sandbox_id = "{target.id}", process_id = "{target.start(["true"]).id}" }}
    """)
    left_out = (":fork", ":batch_create", "/pools", "/organizations/", "/egress-profiles/")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{server.url}/openapi.json",
            "--header",
            f"Authorization: Bearer {server.api_key}",
            "--checks",
            checks,
            "--phases",
            phases,
            "--max-examples",
            "12",
            "--seed",
            "1",
            "--exclude-path-regex",
            "|".join(left_out),
            "--generation-database",
            "none",
            "--request-timeout",
            "120",
            "--no-color",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "SCHEMATHESIS_HOOKS": "tests.harness.default_sizes"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    tested = [name for name in routes(server, "/openapi.json") if not any(part in name for part in left_out)]
    assert f"Tested: {len(tested)}\n" in done.stdout
