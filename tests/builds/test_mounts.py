"""`RUN --mount`. `SEEN` is also what BuildKit 0.32 gives."""

import os
import uuid

import pytest

from space import OperationFailed

MOUNTS = """\
FROM tiny AS stage
RUN --mount=type=cache,id=shared,target=/c mkdir /made && echo staged >/made/file && echo cached >/c/file

FROM stage AS seed

FROM tiny
COPY --from=stage /made/file /etc/covered
WORKDIR /app
RUN --mount=target=. --mount=source=input,target=/etc/covered \\
    --mount=from=stage,source=/made,target=/new/place,rw --mount=type=tmpfs,target=/scratch,size=1m <<EOF
exec >/seen 2>/dev/null
cat input /etc/covered /new/place/file
stat -c '%u %a' input /scratch
touch other || echo read-only
echo changed >/new/place/file && cat /new/place/file
busybox dd if=/dev/zero of=/scratch/big bs=1M count=2 || echo full
EOF
USER app
RUN --mount=type=cache,target=own,uid=1234,mode=0700 stat -c '%u %a' own >own/file
USER root
RUN --mount=type=cache,target=own,uid=1234,mode=0700 --mount=type=cache,id=shared,target=/c,ro \\
    --mount=type=cache,id=seeded,from=seed,source=/made,target=/seeded \\
    --mount=type=secret,id=absent --mount=type=ssh \\
    { cat own/file /c/file /seeded/file; touch /c/file || echo read-only; } >>/seen
"""
SHOW = "cat /seen /etc/covered; ls -A /app; ls -d /c /new /scratch /seeded /run 2>/dev/null; true"
SEEN = """\
given
given
staged
0 644
0 1777
read-only
changed
full
1234 700
cached
staged
read-only
staged
"""


def write_context(directory):
    (directory / "input").write_text("given\n")
    (directory / "input").chmod(0o644)
    os.chown(directory / "input", 9, 9)


def test_every_kind_of_mount_is_there_for_its_step_and_leaves_nothing(build, run, tmp_path):
    write_context(tmp_path)
    build(MOUNTS)
    assert run(SHOW) == SEEN
    # Or the build would hold one sandbox while it waited for room for another.
    seed, first_step = (
        next(at for at, line in enumerate(build.log) if words in line) for words in ("AS seed", "COPY")
    )
    assert seed < first_step


def test_a_cache_outlasts_its_build_even_a_failed_one_and_a_bound_file_is_an_input(build, tmp_path):
    def counted(text, **options):
        (tmp_path / "input").write_text(text)
        step = "echo x >>/c/log; echo $(cat /c/log); [ $(cat /input) != fail ]"
        build(f"FROM tiny\nRUN --mount=type=cache,target=/c --mount=src=input,dst=/input {step}", **options)
        return [line.count("x") for line in build.log if line.startswith("  x")]

    with pytest.raises(OperationFailed):
        counted("fail")
    assert counted("a") == [2]
    assert counted("a") == []
    assert counted("b", no_cache=True) == [1]


@pytest.mark.exhaustive
def test_a_build_that_resumes_gets_the_latest_cache_unless_that_has_outgrown_its_disk(build):
    def seen(mark, **options):
        mount = "RUN --mount=type=cache,id=resumed,target=/c"
        fill = "busybox dd if=/dev/zero of=/c/big bs=1M count=30 2>/dev/null"
        build(f"FROM tiny\n{mount} {fill}\n{mount} touch /c/{mark}; echo has $(ls /c)", **options)
        return [line.strip() for line in build.log if line.startswith("  has")]

    assert seen("one") == ["has big one"]
    assert seen("two") == ["has big one two"]
    assert any("(cached)" in line for line in build.log)
    assert seen("three", disk_mib=160) == ["has big three"]
    assert any("the cache resumed starts anew" in line for line in build.log)


def test_no_line_of_a_secret_is_logged_whatever_its_letters_and_length(build):
    secrets = {"few": "пароль\r\nKEY=pässwörd-ü\n", "many": "".join(f"KEY{n}=value\n" for n in range(300))}
    in_pieces = "busybox head -c 5 few; sleep 0.2; busybox tail -c +6 few"
    build(
        "FROM tiny\n"
        f"RUN --mount=type=secret,id=few cd /run/secrets; {in_pieces}; busybox cut -s -d= -f2 few\n"
        "RUN --mount=type=secret,id=many cat /run/secrets/many\n",
        secrets=secrets,
    )
    assert [line.strip() for line in build.log if "*" in line] == ["*" * 12, "*" * 17, "*" * 13]
    assert "=value" not in str(build.log)
    assert any("the output is left out" in line for line in build.log)


def test_a_secret_reaches_its_step_and_is_kept_nowhere(server, run, tmp_path):
    in_file, in_variable = uuid.uuid4().hex, uuid.uuid4().hex
    (tmp_path / "npmrc").write_text(f"token={in_file}\n")
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text(
        "FROM tiny\n"
        "RUN --mount=type=secret,id=npmrc,required,uid=7 --mount=type=secret,id=key,env=KEY "
        "cat /run/secrets/npmrc; echo key $KEY; busybox cut -d= -f2 /run/secrets/npmrc; "
        "echo ${#KEY} $(stat -c '%s %a %u' /run/secrets/npmrc) >/seen; busybox hostname >/first\n"
        "RUN echo later $KEY $(ls /run/secrets 2>/dev/null) >>/seen; busybox hostname >/second\nRUN true\n"
    )
    refused = server.cli("template", "build", "made", context, check=False)
    assert refused.stderr.endswith("line 2: the secret npmrc is required: add --secret id=npmrc,src=FILE\n")

    options = ("--secret", f"id=npmrc,src={tmp_path}/npmrc", "--secret", "id=key,env=GIVEN")
    log = server.cli("template", "build", "made", context, *options, GIVEN=in_variable).stderr
    assert f"  {'*' * 38}\n  key {'*' * 32}\n  {'*' * 32}\n" in log
    assert run("cat /seen") == "32 39 400 7\nlater\n"
    # The sandbox that held them is never saved: the steps that follow have another.
    assert len(set(run("cat /first /second").split())) == 2
    again = server.cli("template", "build", "made", context, *options, GIVEN="other").stderr
    assert again.count("(cached)") == 3
    assert not any(value in str(server.logs()) + log for value in (in_file, in_variable))
