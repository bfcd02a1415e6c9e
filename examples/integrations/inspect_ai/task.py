"""An Inspect eval whose sandbox is built from the Dockerfile next to it.

With a real model: inspect eval task.py --model PROVIDER/MODEL
With a scripted one: python task.py
"""

from pathlib import Path

import inspect_ai
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


@task
def add_up():
    return Task(
        dataset=[Sample("What is the sum of the numbers in numbers.txt?", target="5050")],
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=includes(),
        sandbox=("space", str(Path(__file__).with_name("Dockerfile"))),
    )


def scripted_reply(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("scripted", f"The sum is {messages[-1].text}")
    else:
        command = "awk '{ sum += $1 } END { print sum }' numbers.txt"
        output = ModelOutput.for_tool_call("scripted", "bash", {"command": command})
    output.usage = ModelUsage()  # Or Inspect would download a tokenizer to count.
    return output


if __name__ == "__main__":
    model = get_model("mockllm/model", custom_outputs=scripted_reply)
    [log] = inspect_ai.eval(add_up(), model=model, display="none")
    print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
