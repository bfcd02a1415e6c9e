"""The blocking SDK, which is derived from the asyncio one."""

import inspect

import pytest

from space import AsyncSandbox, Sandbox
from space.client import code, files, nodes, ports, templates, volumes

TWINS = [
    (code.CodeContexts, code.AsyncCodeContexts),
    (files.Files, files.AsyncFiles),
    (nodes.Nodes, nodes.AsyncNodes),
    (ports.Ports, ports.AsyncPorts),
    (templates.Templates, templates.AsyncTemplates),
    (volumes.Volumes, volumes.AsyncVolumes),
]


@pytest.mark.parametrize("twins", TWINS, ids=lambda twins: twins[0].__name__)
def test_each_asyncio_method_has_a_blocking_twin(twins):
    blocking, asynchronous = (
        {name: inspect.signature(method).parameters for name, method in vars(kind).items() if name[0] != "_"}
        for kind in twins
    )
    assert blocking == asynchronous != {}


def test_a_blocking_method_has_its_twins_help_and_is_no_coroutine_function():
    assert (Sandbox.run.__name__, Sandbox.run.__doc__) == ("run", AsyncSandbox.run.__doc__)
    assert not inspect.iscoroutinefunction(inspect.unwrap(Sandbox.run))
