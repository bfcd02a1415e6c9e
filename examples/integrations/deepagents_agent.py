"""A deep agent writes a script in a sandbox and fixes it. A rollback then undoes the fix.

Needs `pip install ".[deepagents]"`. The model is scripted: replace it with a real one's name.
The optional argument is a template, which needs no Python.
"""

import sys

from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from space import Sandbox
from space.integrations.deepagents import SpaceSandbox

SCRIPT = "/work/answer.sh"
RUN = ("execute", {"command": f"sh {SCRIPT}"})


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def attempt(sandbox, prompt, *calls):
    """Runs an agent whose model makes these tool calls, and returns the first line of the last result."""
    replies = [AIMessage("", tool_calls=[{"id": name, "name": name, "args": args}]) for name, args in calls]
    model = ScriptedModel(messages=iter([*replies, "Done."]))
    agent = create_deep_agent(model, backend=SpaceSandbox(sandbox))
    messages = agent.invoke({"messages": [("user", prompt)]})["messages"]
    return messages[-2].text.splitlines()[0]


with Sandbox.create(*sys.argv[1:]) as sandbox:
    write = ("write_file", {"file_path": SCRIPT, "content": "echo $((6 * 7 - 1))\n"})
    print("first try:", attempt(sandbox, "Write a script that prints the answer.", write, RUN))

    before = sandbox.checkpoint(temporary=True)
    read = ("read_file", {"file_path": SCRIPT})
    edit = ("edit_file", {"file_path": SCRIPT, "old_string": " - 1", "new_string": ""})
    print("after the fix:", attempt(sandbox, "It is off by one.", read, edit, RUN))

    sandbox.rollback(before)
    print("after the rollback:", attempt(sandbox, "Run it again.", RUN))
