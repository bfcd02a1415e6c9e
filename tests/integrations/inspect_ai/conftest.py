import pytest

from tests.harness.images import busybox_layer
from tests.harness.oci import layer, member
from tests.harness.registry import registry
from tests.harness.server import hub_at, installed

APPLETS = """
    sh cat chmod echo env grep head httpd id ls md5sum mkdir nc ps pwd rm setsid sleep tail test touch tr wget
""".split()  # noqa: SIM905
_START = '#!/bin/sh\necho "$GREETING $*" >/tmp/started\nexec "$@"\n'


def push_images(server, hub):
    """`tools` is BusyBox with the user `app`. `greeter` has an ENTRYPOINT, a CMD and other settings too."""
    layers = [busybox_layer(server, *APPLETS), layer(member("tmp/", mode=0o1777))]
    hub.push("library/tools", layers, {"config": {"Cmd": ["sh"]}})
    config = {"Entrypoint": ["/start"], "Cmd": ["sleep", "999"], "Env": ["GREETING=hi $5"], "User": "app"}
    start = layer(member("start", _START.encode(), mode=0o755))
    hub.push("library/greeter", [*layers, start], {"config": config | {"WorkingDir": "/tmp"}})


@pytest.fixture(scope="package")
def server(data_dirs, tmp_path_factory):
    """A local registry is its Docker Hub. It has the package mirrors, to build the template `docker`."""
    with registry(tmp_path_factory.mktemp("registry")) as hub:
        settings = {"trusted_registries": hub.host, "registry_aliases": hub_at(hub.host)}
        with installed(data_dirs(), runtimes="gvisor", **settings) as made:
            del made.env["SPACE_PACKAGE_MIRRORS"]
            made.up()
            push_images(made, hub)
            yield made
