"""Each case runs a module of `python/` with one of E2B's SDKs."""

import pytest

from tests.harness import e2b

MODULES = ("sandboxes", "lifecycle", "commands", "files", "git", "network", "volumes")


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("style", ["sync", pytest.param("async", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sdk", ["old", "new"])
def test_sdk(server, e2b_env, sdk, style, module):
    e2b.run_tests(sdk, style, module, e2b_env)


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["old", "new"])
def test_templates(server, e2b_env, sdk):
    e2b.run_tests(sdk, "sync", "templates", e2b_env)
