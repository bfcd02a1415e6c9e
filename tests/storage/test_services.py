"""Where services that speak S3 differ. Every request has keys and goes to loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from space.settings import Settings
from space.storage import s3 as s3_module
from space.storage.objects import Unreachable, open_objects
from tests.harness.s3 import S3, serving


class Service(BaseHTTPRequestHandler):
    """As AWS, it redirects what is signed for another region. As Google's, it has no DeleteObjects."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server, bucket, signature = self.server, self.path.split("/")[1], self.headers["Authorization"]
        server.seen.append((self.command, self.path, bool(signature)))
        region, headers = server.regions.get(bucket), {"Content-Length": "0", "ETag": '"1"'}
        if server.is_away:
            status = 503
        elif not signature:
            status = 403
            headers |= {"x-amz-bucket-region": region} if region else {}
        elif f"/{region or 'us-east-1'}/s3/" not in signature:
            status = 301
        elif self.command == "PUT":
            server.keys.add(self.path)
            status = 200
        elif self.command == "DELETE":
            status = 204 if self.path in server.keys else 404
            server.keys.discard(self.path)
        else:
            status = 400
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    do_HEAD = do_PUT = do_POST = do_DELETE = answer  # noqa: N815


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("REGION", "DEFAULT_REGION", "ENDPOINT", "ENDPOINT_URL", "ENDPOINT_URL_S3"):
        monkeypatch.delenv(f"AWS_{name}", raising=False)


@contextmanager
def service(**regions):
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.regions, server.keys, server.seen, server.is_away = regions, set(), [], False
        server.settings = S3(f"http://127.0.0.1:{server.server_port}").settings("s3://ours/space")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_a_delete_needs_no_bulk_call_and_a_missing_key_is_no_error():
    with service() as server:
        objects = open_objects(Settings(**server.settings)).plaintext
        objects.put("key", b"data")
        objects.delete("key")
        objects.delete("key")
    assert not server.keys
    assert [method for method, _, _ in server.seen] == ["HEAD", "PUT", "DELETE", "DELETE"]


def test_the_region_is_asked_for_once_at_first_use_and_outranks_the_hosts(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    with service(ours="eu-west-1") as server:
        objects = open_objects(Settings(**server.settings)).plaintext
        assert not server.seen
        objects.put("a", b"")
        objects.put("b", b"")
    assert [path for _, path, is_signed in server.seen if not is_signed] == ["/ours"]
    assert len(server.keys) == 2


def test_the_setting_holds_for_the_own_bucket_and_not_for_another():
    with service(ours="eu-west-1", theirs="ap-south-1") as server:
        settings = Settings(**server.settings, s3_region="eu-west-1")
        open_objects(settings).plaintext.put("key", b"")
        open_objects(settings, "s3://theirs").plaintext.put("key", b"")
        with pytest.raises(Unreachable, match="in another region; check s3_region"):
            open_objects(Settings(**server.settings, s3_region="us-west-2")).plaintext.put("key", b"")
    assert [path for _, path, is_signed in server.seen if not is_signed] == ["/theirs"]
    assert server.keys == {"/ours/space/v1/key", "/theirs/v1/key"}


def test_a_service_that_was_away_is_asked_again(monkeypatch):
    monkeypatch.setattr(s3_module, "_ASK_AGAIN_AFTER_S", 0)
    with service(ours="eu-west-1") as server:
        objects, server.is_away = open_objects(Settings(**server.settings)).plaintext, True
        with pytest.raises(Unreachable, match="cannot be reached"):
            objects.put("key", b"")
        server.is_away = False
        objects.put("key", b"")
    assert server.keys


@pytest.mark.parametrize(
    ("variables", "asked", "region"),
    [
        ({}, "https://s3.us-east-1.amazonaws.com/ours", "eu-west-1"),
        ({"AWS_REGION": "us-gov-west-1"}, "https://s3.us-gov-west-1.amazonaws.com/ours", "us-gov-east-1"),
        ({"AWS_ENDPOINT_URL": "https://s3.example.com/"}, "https://s3.example.com/ours", "auto"),
        ({}, "https://s3.us-east-1.amazonaws.com/ours", "example.com/"),
    ],
)
def test_with_no_endpoint_it_asks_where_the_bucket_would_be(monkeypatch, variables, asked, region):
    def head(url, **_):
        assert url == asked
        return httpx.Response(301, headers={"x-amz-bucket-region": region})

    monkeypatch.setattr(httpx, "head", head)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store = s3_module.S3Client(Settings(**S3(None).settings("s3://ours")), "ours", "v1").store()
    assert store.config["region"] == ("us-east-1" if "/" in region else region)


def test_minio_in_a_region_needs_no_setting(tmp_path):
    with serving(tmp_path / "data", "ours", region="eu-north-1") as minio:
        settings = minio.settings("s3://ours")
        objects = open_objects(Settings(**settings)).plaintext
        objects.put("key", b"data")
        assert objects.get("key", 4) == b"data"
        objects.delete("key")
        assert not objects.find("key")
        with pytest.raises(Unreachable, match="in another region"):
            open_objects(Settings(**settings, s3_region="us-west-2")).plaintext.put("key", b"")
