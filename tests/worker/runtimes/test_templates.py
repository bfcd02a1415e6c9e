import httpx

from tests.harness.images import busybox_layer, load
from tests.harness.oci import layer, member, oci_archive


def test_an_image_with_musl_and_no_shell_serves_from_its_first_moment(server, runtime, create, tmp_path):
    musl = next(server.image_builder().debian.unpacked("musl", ["musl"]).rglob("libc.so")).read_bytes()
    layers = [
        busybox_layer(server),
        layer(member("lib/ld-musl.so.1", musl, mode=0o755), ("www/index.html", "up")),
    ]
    config = {"Entrypoint": ["busybox", "httpd", "-f"], "Cmd": ["-p", "127.0.0.1:8000"], "WorkingDir": "/www"}
    archive = oci_archive(layers, {"config": config | {"User": "app", "Env": ["PATH=/bin", "A=image"]}})
    load(server, tmp_path, "bare", archive, ready_port=8000, runtime=runtime, memory_mib=128)
    try:
        first, second = create(template="bare"), create(template="bare")
        assert (
            [process.pid for process in first.processes()]
            == [process.pid for process in second.processes()]
            != []
        )
        with first.ports.forward(8000) as forward:
            assert httpx.get(forward.url, trust_env=False).text == "up"
        assert first.run(["/lib/ld-musl.so.1"]).stderr.startswith("musl libc")
        assert first.run(["/bin/sh", "-c", "true"]).exit_code == 127
        assert first.run("echo $A").stdout == first.open_shell().run("echo $A").stdout == "image\n"
        assert first.run(["busybox", "id"]).stdout.startswith("uid=1234(app)")
        assert first.files.read_text("index.html") == "up"

        first.files.as_user("root").write("index.html", "saved")
        server.client.templates.save("bare:saved", first.id, runtime=runtime)
        with create(template="bare:saved").ports.forward(8000) as forward:
            assert httpx.get(forward.url, trust_env=False).text == "saved"
    finally:
        server.client.templates.delete("bare")


def test_a_saved_template_has_the_files_of_one_moment(server, runtime, create, tmp_path):
    load(server, tmp_path, "busy", busybox_layer(server, "sh", "touch"), runtime=runtime)
    try:
        # An export comes to /a long before /z, and each has a line for every round.
        source = create(template="busy")
        source.run("for n in $(busybox seq 300); do echo >/m$n; done; touch /a /z").check()
        writer = source.stream("echo begun; until [ -e /stop ]; do echo >>/a; echo >>/z; done; echo ended")
        assert next(iter(writer)).data == b"begun\n"
        server.client.templates.save("busy:saved", source.id, runtime=runtime)
        source.run("touch /stop").check()
        assert writer.wait().stdout == "ended\n"
        first, last = map(create(template="busy:saved").files.read_text, ("/a", "/z"))
        assert first
        assert len(first) - len(last) in (0, 1)
    finally:
        server.client.templates.delete("busy")


def test_a_steps_mounts_are_gone_after_it(server, runtime, create, tmp_path):
    load(server, tmp_path, "mounted", busybox_layer(server, "sh", "cat", "ls", "touch"), runtime=runtime)
    (tmp_path / "input").write_text("bound\n")
    (tmp_path / "Dockerfile").write_text(
        "FROM mounted\n"
        "RUN --mount=src=input,dst=/m/bind --mount=type=secret,id=s,dst=/m/secret "
        "--mount=type=cache,dst=/m/cache --mount=type=tmpfs,dst=/m/tmpfs <<EOF\n"
        "#!/bin/sh -e\ncat /m/bind /m/secret >/seen; touch /m/cache/a /m/tmpfs/a; ! touch /m/bind\nEOF\n"
    )
    try:
        server.client.templates.build("mounted", tmp_path, secrets={"s": "given\n"}, runtime=runtime)
        assert create(template="mounted").run("cat /seen; ls -d /m").stdout == "bound\ngiven\n"
    finally:
        server.client.templates.delete("mounted")
        server.client.templates.prune()
