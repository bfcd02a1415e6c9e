"""Commands for templates."""

import getpass
import json
import re
import sys
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from space.cli import build_secrets, image_lists, options, policies, progress, values
from space.cli.local_server import ensure_server
from space.cli.lookup import id_of
from space.cli.output import local_time, print_json, print_list
from space.cli.sandboxes import SANDBOX_HELP, open_client
from space.model import limits
from space.model.errors import InvalidRequest
from space.model.template import PACKAGES_PROFILE, names_template
from space.model.text import printable

if TYPE_CHECKING:
    from space.client.templates import TemplateOptions

app = typer.Typer(name="template", help="Root filesystems that sandboxes start from.", no_args_is_help=True)


Name = Annotated[str, typer.Argument(metavar="NAME[:TAG]", help="What to call it.")]
Start = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Running in every new sandbox; '' for none.  [default: CMD]"),
]
Ready = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Succeeds once the start command is ready.")
]
ReadyPort = Annotated[int | None, typer.Option(metavar="PORT", help="Accepts connections once it is ready.")]
ReadyTimeout = Annotated[str | None, typer.Option(metavar="DURATION", help="[default: 2m]")]
Login = Annotated[
    str | None,
    typer.Option(metavar="USER@REGISTRY", help="Its password comes from standard input, or a prompt."),
]
DefaultPolicy = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The network policy of its sandboxes, in JSON.")
]
NoReplace = Annotated[bool, typer.Option("--no-replace", help="Fail if a template has the name already.")]


class ListPull(StrEnum):
    MISSING = "missing"
    ALWAYS = "always"


@app.command()
def build(
    name: Name,
    context: Annotated[Path, typer.Argument(help="The directory that COPY takes files from.")] = Path(),
    file: Annotated[Path | None, typer.Option("--file", "-f", help="[default: CONTEXT/Dockerfile]")] = None,
    build_arg: Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="For an ARG.")] = None,
    target: Annotated[str | None, typer.Option(help="The stage to build.  [default: the last]")] = None,
    platform: Annotated[
        str | None, typer.Option(help="It must be the server's, such as linux/amd64.")
    ] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Take every step anew.")] = False,
    no_replace: NoReplace = False,
    allow: options.Allow = None,
    deny: options.Deny = None,
    profile: options.Profile = None,
    secret: build_secrets.Secret = None,
    policy_file: options.PolicyFile = None,
    login: Login = None,
    start: Start = None,
    ready: Ready = None,
    ready_port: ReadyPort = None,
    ready_timeout: ReadyTimeout = None,
    default_policy: DefaultPolicy = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    runtime: options.Runtime = None,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="[default: 1h]")] = None,
    yes: options.Yes = False,
) -> None:
    """Build a template from a Dockerfile; print its digest. RUN reaches the package mirrors and --allow."""
    from space.client.docker_config import logins_for
    from space.client.templates import read_dockerfile

    template_options = _options(
        start, ready, ready_port, ready_timeout, default_policy, vcpu, memory, disk, login, no_replace
    )
    template_options |= {"runtime": runtime, "no_cache": no_cache, "timeout": values.seconds(timeout)}
    args = values.variables(build_arg, option="--build-arg")
    mounted, injected = build_secrets.split(secret or [])
    policy = policies.policy_from(allow, deny, profile, injected, policy_file)
    images = _images_of(read_dockerfile(context, file)[1], args, target)
    ensure_server(yes)
    with open_client() as client, progress.bar("Sending the context") as (on_progress, on_log):
        own = {info.name for info in client.templates.list()}
        pulled = [name for name in images if not names_template(name, own)]
        template_options["logins"] = logins_for(pulled) | dict(template_options["logins"] or {})
        if policy and not policy_file and PACKAGES_PROFILE in client.egress_profiles():
            policy["egress"]["profiles"].append(PACKAGES_PROFILE)
        template_options |= {"network_policy": policy, "on_progress": on_progress, "on_log": on_log}
        digest = client.templates.build(
            name,
            context,
            dockerfile=file,
            args=args,
            target=target,
            platform=platform,
            secrets=mounted,
            **template_options,
        )
    print(digest)


@app.command("import")
def import_image(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NAME SOURCE | IMAGE...",
            help="SOURCE is an image in a registry, an image's archive or directory, or a root's tar.",
        ),
    ] = None,
    images: Annotated[
        bool, typer.Option("--images", help="Take two arguments as images too, not as NAME SOURCE.")
    ] = False,
    file: Annotated[
        list[str] | None,
        typer.Option("--file", "-f", metavar="FILE", help="Images, one on each line; - for standard input."),
    ] = None,
    parallel: Annotated[
        int | None,
        typer.Option(min=1, max=limits.MAX_IMPORTS_UNDER_WAY, help="Images of a list at once.  [default: 8]"),
    ] = None,
    pull: Annotated[
        ListPull | None,
        typer.Option(case_sensitive=False, help="When a list asks the registry.  [default: missing]"),
    ] = None,
    as_json: options.Json = False,
    no_replace: NoReplace = False,
    login: Login = None,
    start: Start = None,
    ready: Ready = None,
    ready_port: ReadyPort = None,
    ready_timeout: ReadyTimeout = None,
    default_policy: DefaultPolicy = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    yes: options.Yes = False,
) -> None:
    """Make the template NAME of a container image, or import a list of images for --image."""
    from space.client.docker_config import logins_for

    arguments = arguments or []
    if not arguments and not file and sys.stdin.isatty():
        raise typer.BadParameter("give NAME SOURCE, images, or --file")
    for_template = (start, ready, ready_port, ready_timeout, default_policy, vcpu, memory, disk)
    # No template's name has a / or an @.
    is_pair = (
        len(arguments) == 2 and image_lists.STDIN not in arguments and not re.search("[/@]", arguments[0])
    )
    if not is_pair or images or file or parallel or pull or as_json:
        if any(option is not None for option in for_template):
            raise typer.BadParameter("a template's size, start command and policy go only with NAME SOURCE")
        if no_replace:
            raise typer.BadParameter("--no-replace goes only with NAME SOURCE")
        if is_pair and not images and not file:
            raise typer.BadParameter(
                "--parallel, --pull and --json are for a list; for two images add --images"
            )
        _import_list(arguments, file or [], parallel, pull, login, as_json=as_json, yes=yes)
        return
    name, source = arguments
    template_options = _options(
        start, ready, ready_port, ready_timeout, default_policy, vcpu, memory, disk, login, no_replace
    )
    looks_local = bool(re.search(r"^[./]|\.(tar|tgz|gz|xz|zst|bz2)$", source))
    is_local = looks_local or Path(source).is_file() or Path(source, "oci-layout").is_file()
    template_options["logins"] = logins_for([] if is_local else [source]) | dict(
        template_options["logins"] or {}
    )
    if ":" in name and not is_local:
        note = f"Making the template {name}. To import both arguments as images, add --images."
        print(printable(note, 2000), file=sys.stderr)
    ensure_server(yes)
    with open_client() as client, progress.bar("Sending the archive") as (on_progress, on_log):
        template_options |= {"on_progress": on_progress, "on_log": on_log}
        make = client.templates.load if is_local else client.templates.pull
        digest = make(name, source, **template_options)
    print(digest)


@app.command()
def save(
    name: Name,
    sandbox: Annotated[str, typer.Argument(help=SANDBOX_HELP)],
    no_replace: NoReplace = False,
    start: Start = None,
    ready: Ready = None,
    ready_port: ReadyPort = None,
    ready_timeout: ReadyTimeout = None,
    default_policy: DefaultPolicy = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
) -> None:
    """Make a template of a sandbox's files, and print its digest."""
    template_options = _options(
        start, ready, ready_port, ready_timeout, default_policy, vcpu, memory, disk, None, no_replace
    )
    with open_client() as client:
        print(client.templates.save(name, id_of(sandbox), **template_options))


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List templates."""
    with open_client() as client:
        listed = client.templates.list()
    rows = [
        (
            info.name,
            ",".join(info.tags) or "(none)",
            info.digest[:19] if info.digest else "(built on first use)",
            f"{info.size_mib} MiB" if info.size_mib else "",
            local_time(info.created_at),
            local_time(info.last_used_at),
        )
        for info in listed
    ]
    print_list(listed, as_json, ("NAME", "TAGS", "DIGEST", "LEAST DISK", "CREATED", "LAST USED"), rows)


@app.command()
def tag(template: options.TemplateName, name: Name) -> None:
    """Give a template one more name."""
    with open_client() as client:
        client.templates.tag(template, name)


@app.command()
def rm(
    templates: Annotated[
        list[str], typer.Argument(help="NAME:TAG, NAME@sha256:DIGEST, or NAME for all its tags.")
    ],
) -> None:
    """Remove templates. Sandboxes and snapshots keep what they use."""
    with open_client() as client:
        for template in templates:
            client.templates.delete(template)


@app.command()
def prune(
    unused_for: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Also remove and print the imported images that have had no sandbox for this long.",
        ),
    ] = None,
) -> None:
    """Remove the templates that have lost their tags, and the build cache."""
    seconds = values.seconds(unused_for, "--unused-for")
    with open_client() as client:
        for image in client.templates.prune(unused_for=seconds):
            print(image)


@app.command()
def store(template: options.TemplateName) -> None:
    """Put a template in the object store for other installations, and print the digest that opens it."""
    with open_client() as client:
        print(client.store_template(template))


@app.command()
def register(
    template: Annotated[str, typer.Argument(help="The NAME or NAME:TAG to give it.")],
    bucket: Annotated[str, typer.Argument(help="Another installation's object store: s3://BUCKET/PREFIX.")],
    digest: Annotated[str, typer.Argument(help="As `space template store` printed it there.")],
) -> None:
    """Copy a template from a bucket that the operator trusts."""
    with open_client() as client:
        client.register_template(template, bucket=bucket, digest=digest.strip().lower())


def _import_list(
    arguments: list[str],
    sources: list[str],
    parallel: int | None,
    pull: ListPull | None,
    login: str | None,
    *,
    as_json: bool,
    yes: bool,
) -> None:
    from space.client.docker_config import logins_for
    from space.client.image_imports import DEFAULT_PARALLEL

    if image_lists.STDIN in arguments or not (arguments or sources):
        sources = [*sources, image_lists.STDIN]
    if login and image_lists.STDIN in sources:
        raise typer.BadParameter("the list and the password cannot both come from standard input")
    names = image_lists.names_from([each for each in arguments if each != image_lists.STDIN], sources)
    logins = logins_for(names) | (_login(login) if login else {})
    ensure_server(yes)
    with open_client() as client, image_lists.progress(len(names)) as on_change:
        imports = client.templates.import_images(
            names,
            parallel=parallel or DEFAULT_PARALLEL,
            pull="always" if pull is ListPull.ALWAYS else "missing",
            logins=logins,
            on_change=on_change,
        )
    if as_json:
        print_json(
            [replace(each, image=image_lists.shown(each.image)) if each.error else each for each in imports]
        )
    else:
        print("".join(f"{each.image} {each.digest}\n" for each in imports if each.digest), end="")
    image_lists.summarize(imports)


def _options(
    start: str | None,
    ready: str | None,
    ready_port: int | None,
    ready_timeout: str | None,
    default_policy: Path | None,
    vcpu: int | None,
    memory: str | None,
    disk: str | None,
    login: str | None,
    no_replace: bool,
) -> "TemplateOptions":
    return {
        "start_command": _command(start),
        "ready_command": _command(ready) or None,
        "ready_port": ready_port,
        "ready_timeout": values.seconds(ready_timeout, "--ready-timeout"),
        "default_network_policy": policies.read(default_policy, "--default-policy")
        if default_policy
        else None,
        "vcpu": vcpu,
        "memory_mib": values.mebibytes(memory, "--memory"),
        "disk_mib": values.mebibytes(disk, "--disk"),
        "logins": _login(login) if login else None,
        "replace": False if no_replace else None,
    }


def _images_of(text: str, args: dict[str, str], target: str | None) -> list[str]:
    """Lists the images for every architecture. Only the server knows its own, so errors are left to it."""
    from space.model import dockerfile

    images = []
    for architecture in ("amd64", "arm64"):
        with suppress(InvalidRequest):
            images += dockerfile.parse(text, args, architecture, target).images
    return images


def _command(text: str | None) -> str | list[str] | None:
    """Parses a command. As in a Dockerfile, a JSON list needs no shell."""
    with suppress(ValueError):
        if isinstance(words := json.loads(text or ""), list):
            return list(map(str, words))
    return text


def _login(text: str) -> dict[str, tuple[str, str]]:
    user, _, registry = text.rpartition("@")
    if not user or ":" in user:
        raise typer.BadParameter(
            "write it as USER@registry.example.com, with no password", param_hint="--login"
        )
    password = getpass.getpass() if sys.stdin.isatty() else sys.stdin.read(65_536).lstrip("\ufeff").strip()
    return {registry: (user, password)}
