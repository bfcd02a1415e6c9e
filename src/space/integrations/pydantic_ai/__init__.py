"""A Space sandbox as the workspace of a Pydantic AI agent.

agent = Agent(model, capabilities=[SpaceSandbox()])
"""

from space.integrations.pydantic_ai.backend import SpaceSandboxBackend
from space.integrations.pydantic_ai.capability import SpaceSandbox

__all__ = ["SpaceSandbox", "SpaceSandboxBackend"]
