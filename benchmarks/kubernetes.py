"""A create from the pool on a real two-node Kubernetes cluster and on a single host, taking turns."""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from space.cli.output import print_table
from tests.harness.kubernetes import installation
from tests.harness.server import installed

SAMPLES, TARGET = 15, 3
# For the kubelet's and the runtime's last work on the Pod that refilled the pool.
SETTLE_S = 1.5


def claim_ms(client, http):
    http.get("/v1/nodes")  # So that its connection is open.
    began = time.perf_counter()
    made = http.post("/v1/sandboxes", json={"template": "base"}).raise_for_status().json()
    took_ms = (time.perf_counter() - began) * 1000
    operation = http.get(f"/v1/operations/{made['operation_id']}").json()
    assert operation["result"]["controller_response"]["start"] == "pool"
    client.connect(made["sandbox_id"]).delete()
    return took_ms


def main():
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        host = stack.enter_context(installed(scratch / "data", runtimes="gvisor", pool_size=1))
        host.cli("setup")
        lab = stack.enter_context(installation.running(scratch / "cluster", pool_size=1))
        host.up()
        stack.callback(host.down, "--no-suspend")

        def timed(*route):
            host.wait_pools_full()
            lab.wait_warm()
            time.sleep(SETTLE_S)
            return claim_ms(*route)

        rounds = [(timed(host.client, host.http), timed(lab.client, lab.http)) for _ in range(SAMPLES + 2)][
            2:
        ]
    single, cluster = map(statistics.median, zip(*rounds, strict=True))
    rows = [("One host", f"{single:.1f}", ""), ("Kubernetes", f"{cluster:.1f}", f"{cluster / single:.2f}")]
    print_table([("Create from the pool", "p50, ms", "Ratio"), *rows])
    return cluster > TARGET * single


if __name__ == "__main__":
    sys.exit(main())
