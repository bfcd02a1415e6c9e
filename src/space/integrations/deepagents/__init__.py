"""A Space sandbox as the backend of a LangChain deep agent.

with Sandbox.create() as sandbox:
    agent = create_deep_agent(model, backend=SpaceSandbox(sandbox))
"""

from space.integrations.deepagents.backend import SpaceSandbox

__all__ = ["SpaceSandbox"]
