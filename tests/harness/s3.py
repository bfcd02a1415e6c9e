"""A real S3 service on loopback: MinIO, from the host or from conda-forge."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from space.host.terminal import Terminal
from space.images.cache import Cache
from space.settings import Settings
from tests.harness import conda
from tests.harness.waiting import eventually

KEY_ID, SECRET_KEY = "tests", "s3-secret-0123456789"


class S3:
    def __init__(self, process, url):
        self.process = process
        self.url = url

    def settings(self, object_store):
        return {
            "object_store": object_store,
            "s3_endpoint": self.url,
            "s3_access_key_id": KEY_ID,
            "s3_secret_access_key": SECRET_KEY,
        }

    def stop(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


def program():
    if found := shutil.which("minio"):
        return found
    cache_dir = Path(os.environ.get("SPACE_CACHE_DIR") or Settings.model_fields["cache_dir"].default)
    return conda.installed(Cache(cache_dir, Terminal().step), "minio", ["minio"]) / "minio"


@contextmanager
def serving(directory, *buckets, port=None):
    for bucket in buckets:
        (directory / bucket).mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{port or free.getsockname()[1]}"
    env = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET_KEY, "HOME": str(directory.parent)}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
    argv = [program(), "server", "--quiet", "--address", address, directory]

    def is_ready():
        assert process.poll() is None
        try:
            return httpx.get(f"http://{address}/minio/health/cluster", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready, "MinIO")
            yield S3(process, f"http://{address}")
        finally:
            process.kill()
