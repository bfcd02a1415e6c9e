import re
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space.model.dockerfile import CopyStep, ImageConfig, MakeDirectoryStep, RunStep, modes, parse
from space.model.dockerfile.steps import BindMount, CacheMount, Download, GitCheckout, SecretMount, TmpfsMount
from space.model.errors import InvalidRequest

SH = ["/bin/sh", "-c"]
SET = {"X": "x", "EMPTY": "", "P": "a/b.tar.gz", "DOT": "."}
CLEAN = """\
# syntax=example.com/dockerfile:1
ARG TAG=1
FROM example.com/base:$TAG AS Build
ENV A=1 \\
# A comment.

    B="two words"
WORKDIR /app
USER app
COPY --chown=app:staff --chmod=640 a b ./
EXPOSE 80
RUN make \\
  all
RUN <<EOF
one
two
EOF
CMD ["serve"]
"""


def planned(body, args=None, **inherited):
    return parse(f"FROM base\n{body}", args or {}, "amd64").target.plan(ImageConfig(**inherited))


def test_a_file_becomes_steps_a_config_and_notes():
    stage = parse(CLEAN, {}, "amd64", "BUILD").target
    assert (stage.index, stage.name, stage.line, stage.base) == (0, "build", 3, "example.com/base:1")
    plan, env = stage.plan(ImageConfig()), {"A": "1", "B": "two words"}
    assert plan.steps == [
        MakeDirectoryStep(8, "WORKDIR /app", "/app", "root"),
        CopyStep(10, CLEAN.split("\n")[9], ["a", "b"], "/app/", None, "app:staff", 0o640, False),
        RunStep(12, "RUN make all", [*SH, "make   all"], env, "/app", "app"),
        RunStep(14, "RUN <<EOF", [*SH, "one\ntwo\n"], env, "/app", "app"),
    ]
    assert plan.config == ImageConfig("app", "/app", env, cmd=["serve"])
    assert plan.notes == ["line 11: EXPOSE has no effect"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\\\n", "\\ \t\n"),
        re.sub(r"(?m)^[A-Z]+ ", lambda found: found[0].lower(), CLEAN),
        CLEAN.replace("\\\n", "`\n").replace("syntax=example.com/dockerfile:1", "Escape = `"),
    ],
    ids=["crlf", "cr", "bom", "no newline", "trailing blanks", "lower case", "backtick"],
)
def test_how_the_file_was_typed_does_not_matter(text):
    clean, other = (parse(each, {}, "amd64").target for each in (CLEAN, text))
    assert (other, other.plan(ImageConfig())) == (clean, clean.plan(ImageConfig()))


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("$X.${X}y$Xy", "x.xy"),
        ("${X:-d}${EMPTY:-d}${NO:-d}", "xdd"),
        ("${X-d}${EMPTY-d}${NO-e}", "xe"),
        ("${X:+a}${EMPTY:+b}${NO:+c}", "a"),
        ("${X+a}${EMPTY+b}${NO+c}", "ab"),
        ("${X:?m}${EMPTY?m}", "x"),
        ("${NO:-${NO:-$X}}", "x"),
        ("${X:-${NO:?unused}}", "x"),
        ("'$X \\'", "$X \\"),
        ('"$X \'\\$X\' \\" \\n"', "x '$X' \" \\n"),
        ("\\$X\\ \\${X}", "$X ${X}"),
        ("a$", "a$"),
        ("${P#*.}|${P##*.}|${P%.*}|${P%%.*}|${P#x}", "tar.gz|gz|a/b.tar|a/b|a/b.tar.gz"),
        ("${P#?}|${P%?z}|${P#*}|${P##*}|${NO%x}", "/b.tar.gz|a/b.tar.|a/b.tar.gz||"),
        (
            "${P/./-}|${P//./}|${P/\\//$X}|${P/b*r/}|${P//[a]/x}",
            "a/b-tar.gz|a/btargz|axb.tar.gz|a/.gz|a/b.tar.gz",
        ),
        ("${NO:-${P%%$DOT*}}", "a/b"),
        ('""', ""),
        ("/a:$PATH", "/a:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ],
)
def test_words_expand(word, value):
    assert planned(f"ENV V={word}", env=SET).config.env["V"] == value


@given(st.text("ab.", max_size=8), st.text("ab*?", max_size=5))
def test_a_pattern_trims_the_shortest_or_longest_end_that_it_matches(value, pattern):
    cuts = range(len(value) + 1)
    after = [value[at:] for at in cuts if fnmatchcase(value[:at], pattern)] or [value]
    before = [value[:at] for at in cuts if fnmatchcase(value[at:], pattern)] or [value]
    word = "|".join(f'${{V{operator}""{pattern}}}' for operator in ("#", "##", "%", "%%"))
    trimmed = planned(f"ENV R={word}", env={"V": value}).config.env["R"]
    assert trimmed.split("|") == [after[0], after[-1], before[-1], before[0]]


@pytest.mark.parametrize(
    ("body", "args", "env"),
    [
        ('ENV A two  "words"=x', {}, {"A": "two  words=x"}),
        ("ENV A=1\nENV A=2 B=$A", {}, {"A": "2", "B": "1"}),
        ("ARG A=1 B=$A C", {}, {"A": "1", "B": "1"}),
        ("ARG A=1", {"A": "$given", "B": "undeclared"}, {"A": "$given"}),
        ("ENV A=env\nARG A", {"A": "arg"}, {"A": "arg"}),
        ("ENV A=env\nARG A", {}, {"A": "env"}),
        ("ARG A\nENV A=env", {"A": "arg"}, {"A": "env"}),
        ("ARG A=${NO:?}", {"A": "arg"}, {"A": "arg"}),
        ("ENV B=$A\nARG A", {"A": "late"}, {"A": "late", "B": ""}),
        ("ARG TARGETARCH BUILDPLATFORM", {}, {"TARGETARCH": "amd64", "BUILDPLATFORM": "linux/amd64"}),
        ("ARG TARGETSTAGE TARGETOS", {"TARGETOS": "own"}, {"TARGETSTAGE": "default", "TARGETOS": "own"}),
    ],
)
def test_of_an_arg_and_an_env_the_later_holds(body, args, env):
    assert planned(f"{body}\nRUN x", args).steps[0].env == env


def test_args_last_into_stages_built_on_theirs_but_not_into_the_image():
    text = "ARG G=g H=h\nFROM base AS a\nARG G L=$HOME/l\nFROM A\nRUN x\nFROM base\nRUN x"
    file = parse(text, {"H": "i", "Z": "z"}, "amd64")
    first = file.stages[0].plan(ImageConfig(env={"HOME": "/h"}))
    assert first.config.env == {"HOME": "/h"}
    assert file.stages[1].base == 0
    assert file.stages[1].plan(first.config, first.args).steps[0].env == {"G": "g", "L": "/h/l", "HOME": "/h"}
    assert file.stages[2].plan(ImageConfig()).steps[0].env == {}
    assert file.unused_args == ["Z"]


@pytest.mark.parametrize(
    ("body", "argv"),
    [
        ('RUN ["a", "$B"]', ["a", "$B"]),
        ("RUN [ -f $B ] # it's", [*SH, "[ -f $B ] # it's"]),
        ('SHELL ["bash", "-ec"]\nRUN a', ["bash", "-ec", "a"]),
        ("RUN a\\\nb \\", [*SH, "ab"]),
        ("RUN echo $(( 1 << n )) '<<EOF' <<<x", [*SH, "echo $(( 1 << n )) '<<EOF' <<<x"]),
        ("RUN <<-'E'\n\t# a\\\n\n\tE", [*SH, "# a\\\n\n"]),
        ("RUN cat << A >a && cat <<B\n1\nA\n2\nB", [*SH, "cat << A >a && cat <<B\n1\nA\n2\nB"]),
    ],
)
def test_commands_are_left_to_the_shell(body, argv):
    assert [step.argv for step in planned(body).steps] == [argv]


@pytest.mark.parametrize(
    ("body", "sources", "destination", "origin"),
    [
        ("COPY . .", ["."], "/w/", None),
        ("COPY / ..", ["."], "/", None),
        ("COPY ./a/../*.py x", ["*.py"], "/w/x", None),
        ("COPY ../a/../../b /", ["b"], "/", None),
        ("COPY --parents ./a/./b/*.c /./d x/", ["a/./b/*.c", "././d"], "/w/x/", None),
        ("COPY --link /a/ //x//y/", ["a"], "/x/y/", None),
        ('COPY ["a b", "$NO/c d"]', ["a b"], "/c d", None),
        ("WORKDIR a\nWORKDIR ../b\nADD a x/.", ["a"], "/w/b/x/", None),
        ("COPY --from=example.com/i ../../a /x", ["a"], "/x", "example.com/i"),
        ("FROM base AS b\nFROM base\nCOPY --from=B / x", ["."], "/w/x", 1),
        ("FROM base\nCOPY --from=0 a x", ["a"], "/w/x", 0),
    ],
)
def test_copies_have_normal_paths(body, sources, destination, origin):
    step = planned(body, cwd="/w").steps[-1]
    assert (step.sources, step.destination, step.origin) == (sources, destination, origin)
    assert step.unpack == ("ADD" in body)


@pytest.mark.parametrize(
    ("body", "entrypoint", "cmd"),
    [
        ("", ["old"], ["args"]),
        ("CMD a b", ["old"], [*SH, "a b"]),
        ('ENTRYPOINT ["e"]', ["e"], []),
        ('CMD ["c"]\nENTRYPOINT ["e"]', ["e"], ["c"]),
        ('ENTRYPOINT e\nCMD ["c"]', [*SH, "e"], []),
        ("ENTRYPOINT []", [], []),
        ('ENTRYPOINT [""]', [], []),
    ],
)
def test_entrypoint_and_cmd_combine(body, entrypoint, cmd):
    config = planned(body, entrypoint=["old"], cmd=["args"]).config
    assert (config.entrypoint, config.cmd) == (entrypoint, cmd)


@pytest.mark.parametrize("platform", ["$BUILDPLATFORM", "linux/arm64/v8", "linux/$TARGETARCH", "aarch64"])
def test_a_platform_must_be_this_one(platform):
    assert parse(f"FROM --platform={platform} scratch", {}, "arm64").stages[0].base == "scratch"


REFUSED = [
    ("ONBUILD ONBUILD RUN x", "cannot follow ONBUILD"),
    ("ONBUILD FETCH x", "unknown instruction 'FETCH'"),
    ("FETCH\x1b x", "unknown instruction 'FETCH\\x1b'"),
    ("RUN --network=host a", "RUN --network=host is not supported"),
    ("RUN --security=insecure a", "RUN --security=insecure is not supported"),
    ("RUN --device=gpu a", "RUN --device=gpu is not supported"),
    ("RUN --mount=type=ssh,required a", "RUN --mount=type=ssh is not supported"),
    ("RUN --mount=type=disk,target=/a a", "not 'disk'"),
    ("RUN --mount=type=cache,target=/ a", "a target other than /"),
    ("RUN --mount=type=cache,target=/a,sharing=no a", "shared, private and locked"),
    ("RUN --mount=type=cache,target=/a,uid=me a", "must be numbers"),
    ("RUN --mount=type=tmpfs,target=/a,size=big a", "like 100m"),
    ("RUN --mount=target=/a,mode=7 a", "a bind mount has no option 'mode'"),
    ("RUN --mount=target a", "not KEY=VALUE"),
    ("RUN --mount=type=secret a", "an id or a target"),
    ("RUN --mount=from=0,target=/a a", "from=0 is not an earlier stage"),
    ("RUN " + "--mount=target=/a " * 129 + "a", "128 flags"),
    ("RUN", "needs an argument"),
    ("RUN []", "must not be empty"),
    ("RUN [1]", "only strings"),
    ("RUN a\0", "NUL"),
    ('RUN ["\\u0000"]', "NUL"),
    ('RUN ["\\ud800"]', "Unicode"),
    ("RUN <<EOF\na", "ends the here-document"),
    ("RUN " + "x" * 140_000, "an argument is longer"),
    ("COPY a <<EOF\na\nEOF", "cannot be the destination"),
    ("COPY <<../a /x\n../a", "cannot name a here-document's file"),
    ("COPY a", "a source and a destination"),
    ("COPY --chmod=u+q a b", "octal"),
    ("COPY --exclude=[ a b", "--exclude"),
    ("COPY https://example.com/a /", "use ADD"),
    ("COPY --chown a b", "needs a value"),
    ("COPY --chown=a --chown=b a b", "twice"),
    ("COPY --from=0 a b", "not an earlier stage"),
    ("COPY --from=later a b\nFROM first AS later", "not an earlier stage"),
    ("COPY --from=$X a b", "variable"),
    ("ADD --from=x a b", "ADD has no flag --from"),
    ("ADD --checksum=md5:1 https://example.com/a /", "sha256:"),
    ("ADD --checksum=1 a /", "needs one source"),
    ("ADD git@example.com:a.git /", "over SSH is not supported"),
    ("ADD https://example.com/a.git?mtime=commit /", "'mtime' in a git URL's query is not supported"),
    ("ADD https://example.com/a.git?tag=a#b /", "ref is given twice"),
    ("ENV A", "needs a value"),
    ("ENV A=b c", "not NAME=VALUE"),
    ("ENV =b", "name must not be empty"),
    ('ENV A="b', 'closing "'),
    ("ENV A=${B", "closing }"),
    ("ENV A=${B:-${C:1:2}}", "unsupported substitution"),
    ("ENV B=b\\\n A=${B/a}", "closing /"),
    ("ENV A=" + "${B:-" * 5000, "nested"),
    ("ENV " + " ".join(f"A{n}=1" for n in range(4097)), "4096 variables"),
    ("ENV " + " ".join(f"A{n}={'x' * 8000}" for n in range(33)), "the environment is longer"),
    ("USER a b", "not USER"),
    ("SHELL bash -c", "JSON array"),
    ("FROM --platform=linux/arm64 base", "only for linux/amd64"),
    ("FROM $NO", "empty"),
    ("FROM a b", "FROM IMAGE AS NAME"),
    ("FROM a AS 1", "cannot name a stage"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_instruction_is_refused_before_anything_runs(body, cause):
    with pytest.raises(InvalidRequest, match=f"^line 2: .*{re.escape(cause)}") as caught:
        parse(f"FROM base AS first\n{body}\n", {}, "amd64", "first" if "later" in body else None)
    assert caught.value.details == {"field": "dockerfile"}


BAD_FILES = [
    ("# Nothing", "line 1: .*no FROM"),
    ("RUN a\nFROM b", "line 1: .*before the first FROM"),
    ("# escape=x", "line 1: the escape character"),
    ("# escape=`\n# escape=`", "line 2: .*twice"),
    ("FROM scratch\nWORKDIR ${A:?name one}", "line 2: A: name one"),
    ("FROM a AS a\nENV M=9\nFROM a\nCOPY --chmod=$M a b", "line 4: --chmod"),
    ("FROM a\n" * 129, "line 129: .*128 stages"),
    ("FROM a\n" + "RUN a\n" * 1000, "line 1001: .*1000 instructions"),
    ("#" * 2**20 + "\n", "line 1: .*1048576 bytes"),
    ("FROM a\nENV A=x\n" + "ENV A=$A$A\n" * 99, "line 19: the value of A"),
    ("FROM a\n" + "ARG A=x$A$A\n" * 99, "line 18: the value of A"),
    (f"FROM a\nENV A={'x' * 4000}\n" + f"COPY {'$A ' * 999}/\n" * 99, "line 4: variables expand"),
    (f"FROM a\nENV A={'x' * 4000}\nENV B=${{A//x/$A}}", "line 3: variables expand"),
]


@pytest.mark.parametrize(("text", "message"), BAD_FILES, ids=[message for _, message in BAD_FILES])
def test_a_bad_file_is_refused_before_anything_runs(text, message):
    with pytest.raises(InvalidRequest, match=f"^{message}"):
        parse(text, {}, "amd64")


def test_only_the_stages_that_the_target_needs_are_judged():
    text = "FROM --platform=linux/arm64 a AS arm64\nFROM b AS amd64\n"
    text += "FROM $TARGETARCH\nRUN --mount=from=c,dst=/c x"
    assert parse(text, {}, "amd64").images == ["b", "c"]
    with pytest.raises(InvalidRequest, match=r"^line 1: --platform=linux/arm64 is not supported"):
        parse(text, {}, "amd64", "arm64")


def test_a_proxy_reaches_commands_with_no_arg():
    step = planned("RUN x", {"No_Proxy": "example.com"}).steps[0]
    assert (step.env, step.proxy_env) == ({}, {"no_proxy": "example.com", "NO_PROXY": "example.com"})


@pytest.mark.parametrize(
    ("flag", "mount"),
    [
        ("target=.", BindMount("/w", None, ".", True)),
        ("Type=BIND,from=i,src=/a/,dst=$X,rw", BindMount("/w/x", "i", "a", False)),
        ("'\"target=/a,b\",readonly=0'", BindMount("/a,b", None, ".", False)),
        ("type=cache,target=c/,sharing=locked", CacheMount("/w/c", "c", False, None, ".", 0o755, 0, 0)),
        ("type=cache,id=i,dst=/c,ro,mode=0700,gid=2", CacheMount("/c", "i", True, None, ".", 0o700, 0, 2)),
        ("type=tmpfs,target=/t,size=1.5MiB", TmpfsMount("/t", 3 * 2**19, False)),
        ("type=secret,id=a/b,required", SecretMount("/run/secrets/b", "a/b", None, True, 0o400, 0, 0)),
        ("type=secret,target=/k/b,env=", SecretMount("/k/b", "b", "b", False, 0o400, 0, 0)),
        ("type=secret,id=a,env=A", SecretMount(None, "a", "A", False, 0o400, 0, 0)),
    ],
)
def test_mounts_have_buildkits_defaults(flag, mount):
    assert planned(f"RUN --mount={flag} x", cwd="/w", env=SET).steps[0].mounts == [mount]


@pytest.mark.parametrize(
    ("arguments", "origin"),
    [
        ("https://me:pw@h/d/a%20b?q", Download("https://me:pw@h/d/a%20b?q", "a b", "")),
        (f"--checksum=sha256:{'0' * 64} http://h", Download("http://h", "__unnamed__", "0" * 64)),
        ("https://h/r.git#v1:docs/", GitCheckout("https://h/r.git", "v1", "docs", "", False, True)),
        ("--keep-git-dir --checksum=ab git://h/r", GitCheckout("git://h/r", "", ".", "ab", True, True)),
        (
            "https://h/r.git?tag=v1&commit=ab&submodules=false",
            GitCheckout("https://h/r.git", "refs/tags/v1", ".", "ab", False, False),
        ),
    ],
)
def test_add_tells_a_download_from_a_repository(arguments, origin):
    [step] = planned(f"ADD {arguments} /x").steps
    assert (step.origin, step.unpack) == (origin, False)
    assert "pw" not in repr(step)


@pytest.mark.parametrize(
    ("before", "symbols", "is_directory", "after"),
    [
        (0o644, "+x", False, 0o755),
        (0o640, "u=rwX,go=rX", False, 0o644),
        (0o700, "u=rwX,go=rX", False, 0o755),
        (0o600, "a+X", True, 0o711),
        (0o750, "g=u,o-r+t", True, 0o1770),
        (0o777, "ug+s,o=", False, 0o6770),
    ],
)
def test_symbolic_modes(before, symbols, is_directory, after):
    assert modes.changed(before, symbols, is_directory) == after


def test_what_depends_on_the_base_image_is_judged_with_it():
    stage = parse("FROM a\nUSER $U\nCOPY --chmod=${M:?} a b $D", {}, "amd64").target
    inherited = ImageConfig(env={"U": "u", "M": "755", "D": "/d/"})
    assert stage.plan(inherited).steps[0].mode == 0o755
    with pytest.raises(InvalidRequest, match=r"^line 3: M: must be set"):
        stage.plan(ImageConfig(env={"U": "u"}))


def test_an_unknown_target_lists_the_stages():
    with pytest.raises(InvalidRequest, match=r"no stage is named 'x' \(build\)"):
        parse(CLEAN, {}, "amd64", "x")


KEYWORDS = ["FROM", "RUN", "COPY", "ADD", "ENV", "ARG", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"]
KEYWORDS += ["ONBUILD RUN"]
PIECES = [
    *"a =$}'\"\\/.[]#\n",
    " a",
    "A=",
    "$A",
    "${A:-",
    "${A:?",
    "..",
    " AS ",
    "<<a",
    "--from=",
    "--chmod=",
    "--mount=",
    "${A%",
    "${A/",
    "https://a/b.git",
]
words = st.lists(st.sampled_from(PIECES) | st.text(max_size=1), max_size=8).map("".join)
lines = st.builds("{} {}\n".format, st.sampled_from(KEYWORDS), words)


@settings(max_examples=300)
@given(st.text() | st.lists(lines, max_size=3).map(lambda body: "FROM a\n" + "".join(body)))
def test_any_text_gives_a_plan_or_a_refusal(text):
    try:
        outcome = [stage.plan(ImageConfig()) for stage in parse(text, {}, "amd64").stages]
    except InvalidRequest as error:
        outcome = error.message
    if isinstance(outcome, str):
        assert re.match(r"line \d+: ", outcome)
        assert outcome.isprintable()
    else:
        assert not any("\0" in "".join([*plan.config.env.values(), plan.config.user]) for plan in outcome)
