"""An image's ENV, USER and WORKDIR, through each way into a sandbox."""

import re
import subprocess
from pathlib import Path

import pytest

from space import InvalidRequest, NotFound
from space.images.templates import TemplateStore
from space.model import limits
from tests.harness import e2b
from tests.harness.images import busybox_layer
from tests.harness.mcp import over_stdio
from tests.harness.oci import layer, member
from tests.harness.terminal import Window, until

APPLETS = "sh cat chmod chown cut echo env grep id mkdir rmdir sleep stat tr wc".split()  # noqa: SIM905
# It replaces PATH in the way that Debian's does, and then adds to it.
PROFILE = """\
if [ "$(id -u)" -eq 0 ]; then
  PATH="/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
else
  PATH="/usr/local/bin:/usr/bin:/bin:/usr/local/games:/usr/games"
fi
export PATH FROM_PROFILE=yes
"""
ENV = ["PATH=/opt/venv/bin:/bin", "MARK=from image", "HOME=/data"]
SHOW = 'echo "<$(id -u):$(id -g) $PWD $HOME $PATH $MARK $LANG>"'
SHOWN = "<1234:50 /srv/app /data /opt/venv/bin:/bin from image C.UTF-8>"


def bash_layer():
    """The host's bash, with its libraries and its UTF-8 locale."""
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))
    paths = ["/bin/bash", *libraries, *Path("/usr/lib/locale/C.utf8").rglob("*")]
    return layer(
        *(member(str(path)[1:], path.read_bytes(), mode=0o755) for path in map(Path, paths) if path.is_file())
    )


@pytest.fixture(scope="module")
def images(server, local_registry):
    """Each is in the registry, and all but `rooted` are also templates of the same name."""
    shared = [
        busybox_layer(server, *APPLETS),
        layer(
            ("etc/profile", PROFILE),
            member("srv/app/", uid=1234),
            member("data/", mode=0o777),
            "root/",
            member("private/", mode=0o700),
        ),
    ]
    with_bash = [*shared, bash_layer()]
    for name, layers, config in (
        ("rooted", with_bash, {"WorkingDir": "/srv/app", "Env": ENV[:2]}),
        ("app", with_bash, {"User": "1234:50", "WorkingDir": "/srv/app", "Env": ENV}),
        ("no-bash", shared, {"User": "4321", "WorkingDir": "/not/there", "Env": [*ENV[:2], "LANG=POSIX"]}),
        ("locked", shared, {"User": "app", "WorkingDir": "/private"}),
    ):
        local_registry.push(f"environment/{name}", layers, {"config": config})
        if name != "rooted":
            server.client.templates.pull(name, f"{local_registry.host}/environment/{name}", on_log=print)
    return f"{local_registry.host}/environment"


@pytest.fixture(scope="module")
def app(server, images):
    with server.client.create("app") as sandbox:
        yield sandbox


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_commands_of_the_sdk_and_the_command_line(server, app):
    assert app.run(SHOW).stdout == f"{SHOWN}\n"
    assert server.cli("exec", app.id, "--", "sh", "-c", SHOW).stdout == f"{SHOWN}\n"
    assert server.cli("run", "-t", "app", "--", "sh", "-c", SHOW).stdout == f"{SHOWN}\n"


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_login_shell_on_a_terminal_keeps_the_path_and_reads_the_rest_of_the_profile(app, shell):
    terminal = app.stream([shell, "-l"], pty=(200, 24))
    terminal.write(f'{SHOW}; echo "profile=$FROM_PROFILE"; exit\n')
    assert SHOWN.encode() in until(terminal, b"profile=yes")


def test_the_shell_of_the_command_line(server, app):
    with Window(server, "shell", app.id) as window:
        window.until("$ ")
        window.type(f'{SHOW}; echo "$((6 * 7))!"\r')
        assert SHOWN.encode() in window.until("42!")


def test_file_calls(app):
    app.files.write("relative", "")
    assert app.run("stat -c %u:%g /srv/app/relative").stdout == "1234:50\n"


@pytest.mark.anyio
async def test_mcp(server, app):
    async with over_stdio(server, "--sandbox", app.id) as agent:
        assert await agent.output(SHOW) == SHOWN
        await agent.call("write_file", path="from-mcp", content="")
    assert app.run("stat -c %u:%g /srv/app/from-mcp").stdout == "1234:50\n"


def test_build_steps_and_the_start_and_ready_commands(server, images, build, run):
    ready = ["sh", "-c", f"[ -s started ] && {SHOW} >ready"]
    digest = build(f"FROM {images}/app\nRUN {SHOW} >built\nCMD {SHOW} >started", ready_command=ready)
    assert run("cat built started ready") == f"{SHOWN}\n" * 3
    # What the agent changed in the build's sandbox is not stored.
    assert PROFILE.encode() in TemplateStore(server.installation.templates_dir).tars(digest)[-1].read_bytes()


def test_a_uid_with_no_entry_a_workdir_that_is_not_there_and_a_locale_of_the_images(server, images):
    with server.client.create("no-bash") as sandbox:
        assert sandbox.run(SHOW).stdout == "<4321:0 /not/there / /opt/venv/bin:/bin from image POSIX>\n"

        sandbox.run("rmdir /not/there", user="root").check()
        as_root = sandbox.files.as_user("root")
        with pytest.raises(NotFound, match="/not/there"):
            as_root.write("astray", "")
        as_root.write("/absolute", "")


def test_only_the_images_own_workdir_is_entered_without_the_right_to(server, images):
    with server.client.create("locked") as sandbox:
        assert sandbox.run(["sh", "-c", "id -u; pwd"]).stdout == "1234\n/private\n"
        with pytest.raises(InvalidRequest, match="Permission denied"):
            sandbox.run("true", cwd="/private")


def test_the_locale_is_utf_8_unless_another_is_set(app):
    count = ["bash", "-c", "name=é; echo ${#name}"]
    assert [app.run(count, env=env).stdout for env in ({}, {"LANG": "C"}, {"LC_ALL": "C"})] == [
        "1\n",
        "2\n",
        "2\n",
    ]


def test_any_variable_that_linux_takes(server, images):
    longest = {"LONG": "é" * (limits.MAX_VARIABLE_BYTES // 2 - 2)}
    assert len(f"LONG={longest['LONG']}".encode()) == limits.MAX_VARIABLE_BYTES
    odd = {"a.b-c": "1", "1st": "", "é x\n": "=\n\x01", "n" * 1000: "x" * 20_000}
    many = {f"V{number}": "" for number in range(limits.MAX_ENV_ENTRIES - 5)}
    of_command = {"ALSO": longest["LONG"], "a.b-c": "2"} | {f"{name}()": "" for name in many}
    with server.client.create("app", env=longest | odd | many) as sandbox:
        # Root's commands are started in another way.
        for user in (None, "root"):
            seen = sandbox.run(["cat", "/proc/self/environ"], env=of_command, user=user).check().stdout
            variables = dict(entry.split("=", 1) for entry in seen.split("\0")[:-1])
            assert variables.items() >= (longest | odd | many | of_command).items()

        for refused in ({"LONG": longest["LONG"] + "x"}, {"": "x"}, {"a=b": "x"}, {"A": "\0"}):
            with pytest.raises(InvalidRequest, match="env"):
                sandbox.run("true", env=refused)


def test_variables_that_would_not_fit_the_agents_frame_are_refused(server, images):
    def escaped(prefix):
        return {f"{prefix}{number}": "\x01" * 130_000 for number in range(2)}

    with server.client.create("app", env=escaped("A")) as sandbox:
        assert sandbox.run(["echo", "fits"], env=escaped("B")).stdout == "fits\n"
        with pytest.raises(InvalidRequest, match="as JSON"):
            sandbox.run(["echo", "\x01" * 50_000], env=escaped("B"))


@pytest.mark.parametrize("sdk", [pytest.param("old", marks=pytest.mark.exhaustive), "new"])
def test_e2b(server, images, sdk):
    e2b.run_tests(sdk, "sync", "environment", e2b.environment(server) | {"IMAGES": images})
