import http.server
import json
import os
import re
import subprocess
import threading

from tools import ROOT, locks


class Osv(http.server.BaseHTTPRequestHandler):
    """Knows of one flaw, and breaks down at one name."""

    def do_POST(self):
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked[query["package"]["name"]] = query["version"]
        ranges = [{"type": "ECOSYSTEM", "events": [{"introduced": "0"}, {"fixed": "2.0"}]}]
        flaw = {"id": "TEST-1", "affected": [{"package": query["package"], "ranges": ranges}]}
        self.send_response(500 if query["package"]["name"] == "unlucky" else 200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"vulns": [flaw]} if query["package"]["name"] == "flawed" else {}).encode()
        )


def test_the_audit_passes_only_what_is_known_to_be_clean(offline, tmp_path):
    for name in ("flawed", "unlucky"):
        (tmp_path / f"{name}.txt").write_text(f"{name}==1.0 --hash=sha256:{'0' * 64}\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Osv) as osv:
        osv.asked = {}
        threading.Thread(target=osv.serve_forever).start()

        def audit(*files):
            argv = [ROOT / "bin/audit", f"--osv-url=http://127.0.0.1:{osv.server_port}"]
            argv += [f"--cache-dir={tmp_path}/cache", *(f"--lock={file}" for file in files)]
            return subprocess.run(argv, env=os.environ | {"no_proxy": "*"}, capture_output=True, text=True)

        try:
            clean, asked = audit(locks.RUNTIME), dict(osv.asked)
            found = audit(tmp_path / "flawed.txt", tmp_path / "unlucky.txt")
        finally:
            osv.shutdown()
    assert clean.returncode == 0, clean.stderr
    assert asked == locks.versions(locks.RUNTIME)
    assert found.returncode == 1
    assert re.search(r"flawed +1\.0 +TEST-1 +2\.0", found.stdout)
    assert found.stderr.endswith(f"audited: {tmp_path}/flawed.txt, {tmp_path}/unlucky.txt\n")
