"""What E2B's builder makes of a base's configuration."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.api.e2b.management.build_steps import Recipe, TemplateStep
from space.api.e2b.management.build_variables import BuildVariables, with_variables
from space.model.dockerfile import ImageConfig, RunStep
from space.model.errors import InvalidRequest

APP = ImageConfig(user="app", cwd="/app", env={"KEPT": "image"})


def recipe(*steps):
    return Recipe([TemplateStep(type=kind, args=args) for kind, *args in steps], {}, True, False)


@pytest.mark.parametrize(
    ("base", "steps", "runs", "final"),
    [
        (APP, [], [], ("app", "/app")),
        (APP, [("RUN", "x", "root")], [("root", "/app")], ("app", "/app")),
        (APP, [("USER", "app"), ("RUN", "x")], [("app", "/app")], ("app", "/app")),
        (APP, [("USER", "1000:1000"), ("WORKDIR", "sub")], [], ("1000:1000", "/app/sub")),
        (APP, [("RUN", "x")], [("user", ".")], ("user", None)),
        (APP, [("USER", "root"), ("RUN", "x"), ("USER", "user")], [("root", "/app")], ("user", None)),
        (ImageConfig(cwd="/app"), [], [], ("user", "/app")),
        (ImageConfig(cwd="/root/work"), [], [], ("user", None)),
        (ImageConfig(user="0:0", cwd="/root"), [("USER", "root")], [], ("root", "/root")),
    ],
)
def test_an_images_user_and_workdir_hold_until_a_step_counts_on_e2bs(base, steps, runs, final):
    plan = recipe(*steps).plan(base)
    own = [(step.user, step.cwd) for step in plan.steps if isinstance(step, RunStep) and step.argv[-1] == "x"]
    assert (own, (plan.config.user, plan.config.cwd)) == (runs, final)


def test_the_log_says_what_of_the_image_was_replaced():
    user, workdir = recipe(("RUN", "x"), ("RUN", "y")).plan(APP).notes
    assert "USER app; set_user" in user
    assert "WORKDIR /app; set_workdir" in workdir


def test_of_the_builds_variables_only_path_lasts():
    env = recipe(("ENV", "TOKEN", "hunter2", "KEPT", "build", "PATH", "$HOME/bin:/bin")).plan(APP).config.env
    assert (env["PATH"], env["KEPT"], env.get("TOKEN")) == ("/home/user/bin:/bin", "image", None)


def test_steps_that_need_the_bases_variables_pass_the_first_check():
    recipe(("WORKDIR", "$FROM_BASE"), ("USER", "${FROM_BASE}")).check()


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([("ENV", "A=B", "x")], "step 1: .*contain ="),
        ([("ENV", "A")], "step 1: .*a value for each"),
        ([("ENV", "A", "x" * 60_000), ("ENV", "A", "$A$A$A")], "step 2: A exceeds"),
        ([("ENV", name, "x" * 60_000) for name in "ABCDE"], "step 5: .*in all"),
    ],
)
def test_bad_variables_are_refused(steps, cause):
    with pytest.raises(InvalidRequest, match=cause):
        recipe(*steps).check()


PIECES = [
    "$A",
    "${A}",
    "${A:+b}",
    "${NONE:-$A}",
    "${NONE-a b}",
    "$(echo run)",
    "`id`",
    "${A:-",
    *"${}'\"\\ é\n*",
]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_the_start_command_gets_the_value_that_steps_get(value):
    variables = BuildVariables({"A": "a *"})
    variables.assign(["B", value], {})
    shell, option, script, *rest = with_variables([("B", value)], ["printenv", "B"])
    argv = [shell, option, script.replace("/.space/bin/busybox ", ""), *rest]
    assert subprocess.check_output(argv, env={"A": "a *"}).decode() == variables.env["B"] + "\n"
