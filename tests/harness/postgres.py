"""A PostgreSQL that Space did not start."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from space.host.postgres import installed_versions
from tests.harness.loopback import free_port

PASSWORD = "hunter2"


@contextmanager
def external_database():
    """Its URL."""
    programs = max(installed_versions().items())[1]
    port = free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        shutil.chown(scratch, "nobody")
        Path(scratch, "password").write_text(PASSWORD)

        def run(program, *arguments):
            subprocess.run(
                [programs / program, "-D", "data", *arguments], cwd=scratch, user="nobody", check=True
            )

        run("initdb", "--username=tests", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        run("pg_ctl", "start", "--log=log", f"--options=-p {port} -h 127.0.0.1 -k ''")
        try:
            yield f"postgresql://tests:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
