"""Space as a sandbox client of the OpenAI Agents SDK. See docs/integrations/openai-agents.md."""

from space.integrations.openai_agents.client import SpaceSandboxClient
from space.integrations.openai_agents.session import SpaceSandboxSession
from space.integrations.openai_agents.state import SpaceSandboxClientOptions, SpaceSandboxSessionState

__all__ = [
    "SpaceSandboxClient",
    "SpaceSandboxClientOptions",
    "SpaceSandboxSession",
    "SpaceSandboxSessionState",
]
