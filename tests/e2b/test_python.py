"""Each case runs a module of `python/` with one of E2B's SDKs."""

from itertools import product

import pytest

from tests.harness import e2b

MODULES = ("sandboxes", "lifecycle", "endings", "commands", "files", "git", "network", "volumes")

QUICK = {("new", "sync"): {"sandboxes", "commands"}}
SLOW = {
    ("old", "sync"): {"sandboxes", "commands"},
    ("new", "sync"): set(MODULES) - {"endings", "git"},
    ("new", "async"): {"commands"},
}


def marks_of(sdk, style, module):
    if module in QUICK.get((sdk, style), ()):
        return []
    return pytest.mark.slow if module in SLOW.get((sdk, style), ()) else pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("sdk", "style", "module"),
    [
        pytest.param(sdk, style, module, marks=marks_of(sdk, style, module))
        for sdk, style, module in product(("old", "new"), ("sync", "async"), MODULES)
    ],
)
def test_sdk(server, e2b_env, sdk, style, module):
    e2b.run_tests(sdk, style, module, e2b_env)


@pytest.mark.exhaustive
@pytest.mark.parametrize("sdk", ["old", "new"])
def test_templates(server, e2b_env, sdk):
    e2b.run_tests(sdk, "sync", "templates", e2b_env)
