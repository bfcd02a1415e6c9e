import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space.model.dockerfile import Config, Copy, MakeDirectory, Run, parse
from space.model.errors import InvalidRequest

SH = ["/bin/sh", "-c"]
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
    return parse(f"FROM base\n{body}", args or {}, "amd64").target(None).plan(Config(**inherited))


def test_a_file_becomes_steps_a_config_and_notes():
    stage = parse(CLEAN, {}, "amd64").target("BUILD")
    assert (stage.index, stage.name, stage.line, stage.base) == (0, "build", 3, "example.com/base:1")
    plan, env = stage.plan(Config()), {"A": "1", "B": "two words"}
    assert plan.steps == [
        MakeDirectory(8, "WORKDIR /app", "/app", "root"),
        Copy(10, CLEAN.split("\n")[9], ["a", "b"], "/app/", None, "app:staff", 0o640, False),
        Run(12, "RUN make all", [*SH, "make   all"], env, "/app", "app"),
        Run(14, "RUN <<EOF", [*SH, "one\ntwo\n"], env, "/app", "app"),
    ]
    assert plan.config == Config("app", "/app", env, cmd=["serve"])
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
    clean, other = (parse(each, {}, "amd64").target(None) for each in (CLEAN, text))
    assert (other, other.plan(Config())) == (clean, clean.plan(Config()))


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
        ('""', ""),
        ("/a:$PATH", "/a:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ],
)
def test_words_expand(word, value):
    assert planned(f"ENV V={word}", env={"X": "x", "EMPTY": ""}).config.env["V"] == value


@pytest.mark.parametrize(
    ("body", "args", "env"),
    [
        ('ENV A two  "words"=x', {}, {"A": "two  words=x"}),
        ("ENV A=1\nENV A=2 B=$A", {}, {"A": "2", "B": "1"}),
        ("ARG A=1 B=$A C", {}, {"A": "1", "B": "1"}),
        ("ARG A=1", {"A": "$given", "B": "undeclared"}, {"A": "$given"}),
        ("ENV A=env\nARG A", {"A": "arg"}, {"A": "env"}),
        ("ENV B=$A\nARG A", {"A": "late"}, {"A": "late", "B": ""}),
        ("ARG TARGETARCH BUILDPLATFORM", {}, {"TARGETARCH": "amd64", "BUILDPLATFORM": "linux/amd64"}),
        ("", {"no_proxy": "example.com"}, {"no_proxy": "example.com"}),
    ],
)
def test_commands_see_args_under_env(body, args, env):
    assert planned(f"{body}\nRUN x", args).steps[0].env == env


def test_args_last_into_stages_built_on_theirs_but_not_into_the_image():
    text = "ARG G=g H=h\nFROM base AS a\nARG G L=$HOME/l\nFROM A\nRUN x\nFROM base\nRUN x"
    file = parse(text, {"H": "i", "Z": "z"}, "amd64")
    first = file.stages[0].plan(Config(env={"HOME": "/h"}))
    assert first.config.env == {"HOME": "/h"}
    assert file.stages[1].base == 0
    assert file.stages[1].plan(first.config).steps[0].env == {"G": "g", "L": "/h/l", "HOME": "/h"}
    assert file.stages[2].plan(Config()).steps[0].env == {}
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
        ("RUN cat << A >a && cat <<B\n1\nA\n2\nB", [*SH, "cat << A >a && cat <<B\n1\nA\n2\nB\n"]),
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
    ("ONBUILD RUN x", "ONBUILD is not supported"),
    ("FETCH\x1b x", "unknown instruction 'FETCH\\x1b'"),
    ("RUN --mount=type=cache,target=/x a", "RUN --mount is not supported"),
    ("RUN --network=none a", "RUN --network"),
    ("RUN", "needs an argument"),
    ("RUN []", "must not be empty"),
    ("RUN [1]", "only strings"),
    ("RUN a\0", "NUL"),
    ('RUN ["\\u0000"]', "NUL"),
    ('RUN ["\\ud800"]', "Unicode"),
    ("RUN <<EOF\na", "ends the here-document"),
    ("RUN <<EOF\n#!/bin/bash\nEOF", "#!"),
    ("RUN " + "x" * 140_000, "an argument is longer"),
    ("COPY <<EOF /x\na\nEOF", "here-document"),
    ("COPY a", "a source and a destination"),
    ("COPY a b c", "ends with /"),
    ("COPY a/../../b /", "outside the build context"),
    ("COPY ../$X /", "outside the build context"),
    ("COPY --chmod=u+x a b", "octal"),
    ("COPY --chown a b", "needs a value"),
    ("COPY --chown=a --chown=b a b", "twice"),
    ("COPY --from=0 a b", "not an earlier stage"),
    ("COPY --from=later a b\nFROM base AS later", "not an earlier stage"),
    ("COPY --from=$X a b", "variable"),
    ("ADD --from=x a b", "ADD --from"),
    ("ADD https://example.com/$X /", "URL"),
    ("ADD git@example.com:a.git /", "git"),
    ("ENV A", "needs a value"),
    ("ENV A=b c", "not NAME=VALUE"),
    ("ENV =b", "name must not be empty"),
    ('ENV A="b', 'closing "'),
    ("ENV A=${B", "closing }"),
    ("ENV A=${B:-${C%.*}}", "unsupported substitution"),
    ("ENV A=" + "${B:-" * 5000, "nested"),
    ("ENV " + " ".join(f"A{n}=1" for n in range(257)), "256 variables"),
    ("ENV " + " ".join(f"A{n}={'x' * 8000}" for n in range(9)), "the environment is longer"),
    ("USER a b", "not USER"),
    ("SHELL bash -c", "JSON array"),
    ("FROM --platform=linux/arm64 base", "only for linux/amd64"),
    ("FROM $NO", "empty"),
    ("FROM a b", "FROM IMAGE AS NAME"),
    ("FROM a AS 1", "cannot name a stage"),
    ("FROM a AS FIRST", "already named"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_instruction_is_refused_before_anything_runs(body, cause):
    with pytest.raises(InvalidRequest, match=f"^line 2: .*{re.escape(cause)}") as caught:
        parse(f"FROM base AS first\n{body}\n", {}, "amd64")
    assert caught.value.details == {"field": "dockerfile"}


BAD_FILES = [
    ("# Nothing", "line 1: .*no FROM"),
    ("RUN a\nFROM b", "line 1: .*before the first FROM"),
    ("# escape=x", "line 1: the escape character"),
    ("# escape=`\n# escape=`", "line 2: .*twice"),
    ("FROM scratch\nWORKDIR ${A:?name one}", "line 2: A: name one"),
    ("FROM a AS a\nENV M=9\nFROM a\nCOPY --chmod=$M a b", "line 4: --chmod"),
    ("FROM a\n" * 65, "line 65: .*64 stages"),
    ("FROM a\n" + "RUN a\n" * 1000, "line 1001: .*1000 instructions"),
    ("#" * 2**20 + "\n", "line 1: .*1048576 bytes"),
    ("FROM a\nENV A=x\n" + "ENV A=$A$A\n" * 99, "line 16: the value of A"),
    ("FROM a\n" + "ARG A=x$A$A\n" * 99, "line 15: the value of A"),
    (f"FROM a\nENV A={'x' * 4000}\n" + f"COPY {'$A ' * 999}/\n" * 99, "line 4: variables expand"),
]


@pytest.mark.parametrize(("text", "message"), BAD_FILES, ids=[message for _, message in BAD_FILES])
def test_a_bad_file_is_refused_before_anything_runs(text, message):
    with pytest.raises(InvalidRequest, match=f"^{message}"):
        parse(text, {}, "amd64")


def test_what_depends_on_the_base_image_is_judged_with_it():
    stage = parse("FROM a\nUSER $U\nCOPY --chmod=${M:?} a b $D", {}, "amd64").target(None)
    inherited = Config(env={"U": "u", "M": "755", "D": "/d/"})
    assert stage.plan(inherited).steps[0].mode == 0o755
    with pytest.raises(InvalidRequest, match=r"^line 3: M: must be set"):
        stage.plan(Config(env={"U": "u"}))


def test_an_unknown_target_lists_the_stages():
    with pytest.raises(InvalidRequest, match=r"no stage is named 'x' \(build\)"):
        parse(CLEAN, {}, "amd64").target("x")


KEYWORDS = ["FROM", "RUN", "COPY", "ADD", "ENV", "ARG", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"]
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
]
words = st.lists(st.sampled_from(PIECES) | st.text(max_size=1), max_size=8).map("".join)
lines = st.builds("{} {}\n".format, st.sampled_from(KEYWORDS), words)


@settings(max_examples=300)
@given(st.text() | st.lists(lines, max_size=3).map(lambda body: "FROM a\n" + "".join(body)))
def test_any_text_gives_a_plan_or_a_refusal(text):
    try:
        outcome = [stage.plan(Config()) for stage in parse(text, {}, "amd64").stages]
    except InvalidRequest as error:
        outcome = error.message
    if isinstance(outcome, str):
        assert re.match(r"line \d+: ", outcome)
        assert outcome.isprintable()
    else:
        assert not any("\0" in "".join([*plan.config.env.values(), plan.config.user]) for plan in outcome)
