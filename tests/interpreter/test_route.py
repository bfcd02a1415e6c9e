"""The host's side, with a stand-in for the interpreter, so that nothing need be installed."""

import json

import pytest

from space import FailedPrecondition, InvalidRequest, NotFound, ServiceUnavailable
from space.builds import stock
from space.builds.stock.interpreter import limits
from space.model import dockerfile
from space.model.template import INTERPRETER_PORT, INTERPRETER_TEMPLATE

STAND_IN = f"""
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        open("/asked", "wb").write(self.rfile.read(int(self.headers["content-length"])))
        self.wfile.write(open("/reply", "rb").read())
    do_GET = do_POST
http.server.HTTPServer(("127.0.0.1", {INTERPRETER_PORT}), Handler).serve_forever()
"""
OK = b"HTTP/1.1 200 OK\r\n\r\n"
END = b'{"type": "end_of_execution"}\n'


@pytest.fixture(scope="module")
def stand_in(shared_server, tmp_path_factory):
    context = tmp_path_factory.mktemp("stand-in")
    (context / "Dockerfile").write_text(f"FROM base\nCMD {json.dumps(['python3', '-c', STAND_IN])}")
    shared_server.client.templates.build("stand-in", context, ready_port=INTERPRETER_PORT)
    with shared_server.client.create("stand-in", env={"A": "sandbox", "B": "sandbox"}) as made:
        yield made
    shared_server.client.templates.delete("stand-in")


def test_the_stock_template_serves_on_the_port_that_marks_it():
    request = stock.request_for(INTERPRETER_TEMPLATE)
    assert request.ready_port == limits.PORT == INTERPRETER_PORT
    dockerfile.parse(request.source.text, {}, "amd64")
    for name in ("__main__.py", "bash_kernel.sh", "javascript_kernel.js"):
        assert f"cat >{name} " in request.source.text


def test_a_sandbox_with_no_interpreter_is_told_the_template(server):
    with server.client.create() as plain:
        for use in (lambda: plain.run_code("1"), plain.code_contexts.list):
            with pytest.raises(FailedPrecondition, match=INTERPRETER_TEMPLATE):
                use()


def test_the_cell_gets_the_sandboxs_variables_under_its_own(stand_in):
    stand_in.files.write("/reply", OK + b'{"type": "new"}\n{"type": "stdout", "text": "hi"}\n' + END)
    assert stand_in.run_code("1", env={"B": "cell"}, timeout="1m").stdout == "hi"
    asked = json.loads(stand_in.files.read("/asked"))
    assert (asked["env_vars"], asked["timeout_s"]) == ({"A": "sandbox", "B": "cell"}, 60)
    with pytest.raises(InvalidRequest, match="code"):
        stand_in.run_code("#" * (limits.MIB + 1))


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        pytest.param(b"nonsense\r\n\r\n", ServiceUnavailable, "no valid reply", id="not HTTP"),
        pytest.param(b"HTTP/1.1 401 No\r\n\r\n", ServiceUnavailable, "no valid reply", id="other status"),
        pytest.param(b"HTTP/1.1 404 No\r\n\r\n\x1b[2J", NotFound, r"^\\x1b\[2J$", id="escapes"),
        pytest.param(
            b"HTTP/1.1 404 No\r\n\r\n" + b"x" * limits.MIB, ServiceUnavailable, "no valid", id="long"
        ),
        pytest.param(OK, ServiceUnavailable, "before the cell ended", id="no end"),
        pytest.param(
            b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{", ServiceUnavailable, "before the cell", id="cut"
        ),
        pytest.param(OK + b"[]\n" + END, ServiceUnavailable, "not an event", id="list"),
        pytest.param(
            OK + b'{"type": "stdout", "text": 1}\n' + END, ServiceUnavailable, "not an", id="number"
        ),
        pytest.param(OK + b" " * 18 * limits.MIB + END, ServiceUnavailable, "event of over", id="long line"),
    ],
)
def test_a_bad_reply_is_an_error(stand_in, reply, error, message):
    stand_in.files.write("/reply", reply)
    with pytest.raises(error, match=message):
        stand_in.run_code("1")


def test_a_list_of_contexts_is_checked(stand_in):
    stand_in.files.write("/reply", OK + b'[{"id": "a", "language": "python", "cwd": "/"}]')
    assert [context.id for context in stand_in.code_contexts.list()] == ["a"]
    stand_in.files.write("/reply", OK + b'[{"id": "../a", "language": "python", "cwd": "/"}]')
    with pytest.raises(ServiceUnavailable, match="no valid reply"):
        stand_in.code_contexts.list()
