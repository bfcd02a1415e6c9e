import os
import uuid

import e2b
import pytest
from e2b import TemplateBuildStatus

from sdk import IS_NEW, Sandbox, Template, eventually, everything, new_only, pages, sh, unique, visit

SIZE = {"cpu_count": 1, "memory_mb": 512}
SAID = unique("said")  # Or the step would come from the cache of an earlier run.


def delete(name):
    """The old SDK has only this way, which is the same request."""
    return Template.delete(name) if IS_NEW else Sandbox.delete_snapshot(name)


def tags_of(name):
    return {tag.tag: tag.build_id for tag in Template.get_tags(name)}


@pytest.fixture
def name():
    name = unique("template")
    yield name
    delete(name)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The build's info, and its log."""
    context = tmp_path_factory.mktemp("context")
    (context / "site/sub").mkdir(parents=True)
    for path in ("site/index.html", "site/sub/deep", "site/left.out", "tool", "a.txt", "b.txt"):
        (context / path).write_text(path)
    (context / "site/link").symlink_to("index.html")

    template = (
        Template(file_context_path=context, file_ignore_patterns=["**/*.out"])
        .from_base_image()
        .set_envs({"STAGE": "build value"})
        .run_cmd(['echo "$(id -un) $PWD $STAGE" >first-step', f"echo {SAID}"])
        .make_dir("/srv/app", mode=0o777, user="root")
        .set_workdir("/srv/app")
        .copy("site", "site")
        .copy("tool", "/usr/local/bin/tool", user="root", mode=0o750)
        .copy_items([{"src": "*.txt", "dest": "texts/"}])
        .rename("texts/b.txt", "texts/c.txt")
        .remove("texts/a.txt")
        .make_symlink("texts/c.txt", "shortcut")
        .set_start_cmd(
            'echo "$(id -un) $STAGE" >started; python3 -m http.server 8000', e2b.wait_for_port(8000)
        )
    )
    name, log = unique("built"), []
    yield Template.build(template, name, on_build_logs=log.append, **SIZE), log
    delete(name)


@pytest.fixture(scope="module")
def sandbox(built):
    with Sandbox.create(built[0].name, timeout=900) as created:
        yield created


def test_a_build_reports_its_log_once(built):
    info, log = built
    assert (info.template_id, info.tags) == (info.name, ["default"])
    assert str(uuid.UUID(info.build_id)) == info.build_id
    assert [entry.message.strip() for entry in log].count(SAID) == 1

    status = Template.get_build_status(info)
    assert (status.status, status.build_id, status.reason) == (TemplateBuildStatus.READY, info.build_id, None)
    assert Template.get_build_status(info, logs_offset=2).log_entries[0] == status.log_entries[2]
    assert Template.get_build_status(info, logs_offset=100_000).log_entries == []


def test_steps_run_as_the_user_with_the_builds_variables(sandbox):
    assert sandbox.files.read("/home/user/first-step") == "user /home/user build value\n"
    assert sh(sandbox, 'echo "$(id -un) $PWD <$STAGE>"') == "user /srv/app <>"


def test_copies_keep_their_shape_and_get_their_owner(sandbox):
    tree = sh(sandbox, "find site texts shortcut -printf '%p %y %u\\n' | LC_ALL=C sort").splitlines()
    assert tree == [
        "shortcut l user",
        "site d user",
        "site/index.html f user",
        "site/link l user",
        "site/sub d user",
        "site/sub/deep f user",
        "texts d user",
        "texts/c.txt f user",
    ]
    assert sh(sandbox, "cat shortcut") == "b.txt"
    assert sh(sandbox, "stat -c '%U %a' /usr/local/bin/tool") == "root 750"


def test_a_sandbox_finds_the_start_command_ready(built, sandbox):
    assert visit(sandbox, 8000, "/started").text == "user build value\n"
    info = sandbox.get_info()
    assert (info.template_id, info.cpu_count, info.memory_mb) == (built[0].name, 1, 512)


def test_tags_are_given_and_taken(built, create):
    info = built[0]
    assert Template.exists(info.name)
    assert not Template.alias_exists("no-such-template")

    assigned = Template.assign_tags(f"{info.name}:default", ["v1", "stable"])
    assert (assigned.build_id, sorted(assigned.tags)) == (info.build_id, ["stable", "v1"])
    assert tags_of(info.name) == dict.fromkeys(["default", "stable", "v1"], info.build_id)
    assert create(f"{info.name}:v1").files.exists("/srv/app/started")

    Template.remove_tags(info.name, ["v1", "stable"])
    assert list(tags_of(info.template_id)) == ["default"]
    with pytest.raises(e2b.SandboxException, match="404"):
        Sandbox.create(f"{info.name}:v1")
    with pytest.raises(e2b.TemplateException, match="404"):
        Template.assign_tags(f"{info.name}:v1", "v2")
    with pytest.raises(e2b.TemplateException, match="404"):
        Template.get_tags("no-such-template")


@new_only
def test_templates_and_builds_are_listed(built):
    info = built[0]
    paged = pages(Template.list(limit=1))
    assert max(map(len, paged)) == 1
    [listed] = [item for page in paged for item in page if item.template_id == info.template_id]
    assert (listed.build_id, listed.names, listed.public) == (info.build_id, [info.name], False)
    assert (listed.build_status, listed.cpu_count, listed.memory_mb) == (TemplateBuildStatus.READY, 1, 512)

    detail = Template.get_info(info.name)
    assert (detail.template_id, detail.build_count) == (info.template_id, 1)
    assert (detail.default_build.build_id, detail.default_build.memory_mb) == (info.build_id, 512)

    [build] = everything(Template.list_builds(info.name, tags=["default"]))
    assert (build.build_id, build.status, build.tags) == (
        info.build_id,
        TemplateBuildStatus.READY,
        ["default"],
    )
    assert build.created_at <= build.finished_at
    assert everything(Template.list_builds(info.name, statuses=[TemplateBuildStatus.ERROR])) == []
    assert everything(Template.list_builds(info.name, tags=["absent"])) == []

    with pytest.raises(e2b.TemplateNotFoundException):
        Template.get_info("no-such-template")
    with pytest.raises(e2b.TemplateNotFoundException):
        Template.list_builds("no-such-template").next_items()


def test_a_template_is_built_on_another_in_the_background_and_deleted(built, name, create):
    template = (
        Template()
        .from_template(built[0].name)
        .set_user("root")
        .skip_cache()
        .run_cmd("id -un >/added")
        .set_ready_cmd(e2b.wait_for_file("/added"))
    )
    info = Template.build_in_background(template, f"{name}:v1", tags=["extra"], **SIZE)
    assert sorted(info.tags) == ["extra", "v1"]
    unfinished = (TemplateBuildStatus.WAITING, TemplateBuildStatus.BUILDING)
    eventually(lambda: Template.get_build_status(info).status not in unfinished, "the build")
    assert tags_of(name) == {"extra": info.build_id, "v1": info.build_id}

    sandbox = create(f"{name}:extra")
    assert (delete(name), delete(name), Template.exists(name)) == (True, False, False)
    assert sh(sandbox, "id -un; cat /added /srv/app/site/sub/deep") == "root\nroot\nsite/sub/deep"


def test_a_failed_step_fails_the_build(name):
    log = []
    template = Template().from_dockerfile("FROM base\nRUN echo went-$((6 * 7)) >&2; exit 7\n")
    with pytest.raises(e2b.BuildException, match="7"):
        Template.build(template, name, on_build_logs=log.append, **SIZE)
    assert any("went-42" in entry.message for entry in log)
    with pytest.raises(e2b.SandboxException, match="404"):
        Sandbox.create(name)


@pytest.mark.parametrize("image", ["base", "space/base:latest"])
def test_the_name_of_a_stock_template_is_no_image(name, image):
    log = []
    Template.build(Template().from_image(image), name, on_build_logs=log.append, **SIZE)
    assert any(f"the template {image.removeprefix('space/')} is" in entry.message for entry in log)


def test_an_unknown_base_fails_the_build(name):
    with pytest.raises(e2b.BuildException, match="no-such-template"):
        Template.build(Template().from_template("no-such-template"), name, **SIZE)
    with pytest.raises(e2b.BuildException, match=r"template.* no-such-template"):
        Template.build(Template().from_image("space/no-such-template"), name, **SIZE)


def test_cloud_logins_are_refused_by_name(name):
    image = f"{os.environ['E2B_DOMAIN']}/absent"
    for template, cloud in [
        (Template().from_aws_registry(image, "key-id", "secret-key", "region"), "aws"),
        (Template().from_gcp_registry(image, {"type": "service_account"}), "gcp|serviceAccount"),
    ]:
        with pytest.raises(e2b.BuildException, match=f"400.*(?i:{cloud})"):
            Template.build(template, name, **SIZE)


@new_only
@pytest.mark.parametrize(("option", "value"), [("max_cpu_count", 4), ("max_memory_mb", 4096)])
def test_a_size_to_grow_to_is_refused_by_name(name, option, value):
    with pytest.raises(e2b.BuildException, match=f"400.*(?i:{option.replace('_', '_?')})"):
        Template.build(Template().from_base_image(), name, **SIZE, **{option: value})
