"""An image's ENV, USER and WORKDIR. tests/builds/test_environment.py makes the images, and runs this."""

import os

import pytest
from e2b import PtySize, wait_for_file

from sdk import Output, Sandbox, Template, sh, unique

IMAGES = os.environ["IMAGES"]
SHOW = 'echo "<$(id -u):$(id -g) $PWD $HOME $PATH $MARK>"'
SHOWN = "<1234:50 /srv/app /data /opt/venv/bin:/bin from image>"


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create("app", timeout=900) as created:
        yield created


@pytest.fixture
def built(create):
    def built(template):
        Template.build(template, name := unique("environment"), cpu_count=1, memory_mb=512)
        return create(name)

    return built


def on_terminal(sandbox, line):
    shell = Output(sandbox.pty.create, "on_data", PtySize(rows=24, cols=200))
    sandbox.pty.send_stdin(shell.pid, f'{line}; echo "$((6 * 7))!"\n'.encode())
    shell.wait_for("42!")
    return shell.text


def test_commands_and_terminals(sandbox):
    assert sh(sandbox, f"{SHOW}; echo $FROM_PROFILE $LANG") == f"{SHOWN}\nyes C.UTF-8"
    assert SHOWN in on_terminal(sandbox, SHOW)
    assert sh(sandbox, "echo $PATH", user="root", envs={"PATH": "/own:/bin"}) == "/own:/bin"
    assert sh(sandbox, "id -u; id -g", user="7:8") == "7\n8"


def test_files(sandbox):
    assert sandbox.files.write("relative", "").path == "/srv/app/relative"
    assert sandbox.files.write("~/at-home", "").path == "/data/at-home"
    assert sh(sandbox, "stat -c %u:%g relative ~/at-home") == "1234:50\n1234:50"


def test_long_and_oddly_named_variables(create):
    sandbox = create("app", envs={"LONG": "x" * 20_000, "a.b": "1"})
    assert (
        sh(sandbox, "echo ${#LONG} ${#OWN}; env | grep ^a.b=", envs={"OWN": "x" * 20_000})
        == "20000 20000\na.b=1"
    )


def test_an_image_with_no_bash(create):
    sandbox, shown = create("no-bash"), "<4321:0 /not/there / /opt/venv/bin:/bin from image>"
    assert sh(sandbox, SHOW) == shown
    assert shown in on_terminal(sandbox, SHOW)


def test_a_template_of_an_image_alone_is_that_image_even_with_no_bash(built):
    ready = wait_for_file("/tmp/started")
    sandbox = built(Template().from_image(f"{IMAGES}/no-bash").set_start_cmd(f"{SHOW} >/tmp/started", ready))
    shown = "<4321:0 /not/there / /opt/venv/bin:/bin from image>"
    assert sh(sandbox, f"{SHOW}; cat /tmp/started") == f"{shown}\n{shown}"
    assert sandbox.files.write("relative", "").path == "/not/there/relative"


def test_a_dockerfiles_variables_are_real_environment_in_its_steps(built, tmp_path):
    (tmp_path / "tool").write_text("")
    dockerfile = (
        f"FROM {IMAGES}/rooted\nENV TOP=/opt/tool PATH=/first:$PATH\nWORKDIR $TOP\nCOPY tool ${{TOP}}/bin/\n"
    )
    sandbox = built(
        Template(file_context_path=tmp_path)
        .from_dockerfile(dockerfile)
        .set_user("root")
        .set_envs({"MARK": "1 $MARK", "a.b": "${UNSET:-$TOP}"})
        .run_cmd("cat /proc/$$/environ >step; echo $PATH >path")
        .set_start_cmd("cat /proc/$$/environ >start; echo >started", 'cat "$TOP/started"')
    )
    path = "/first:/opt/venv/bin:/bin"
    for name in ("step", "start"):
        entries = set(sandbox.files.read(f"/opt/tool/{name}").split("\0"))
        assert entries >= {"MARK=1 from image", "a.b=/opt/tool", f"PATH={path}", "LANG=C.UTF-8"}
    assert sh(sandbox, f"{SHOW}; cat path bin/tool") == f"<0:0 /opt/tool /root {path} from image>\n{path}"
    assert sandbox.files.write("relative", "").path == "/root/relative"
