from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class Model(BaseChatModel):
    """Runs one command, and answers with its output."""

    model: str

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        results = [message.text for message in messages if message.type == "tool"]
        call = {"id": "1", "name": "execute", "args": {"command": "ls -d /.space; pwd; echo $GREETING"}}
        reply = AIMessage(results[-1]) if results else AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])
