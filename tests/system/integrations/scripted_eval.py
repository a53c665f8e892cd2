"""Run the Inspect tasks on standard input, each with a model that makes the given tool calls. Print the logs' paths."""

import json
import sys
from pathlib import Path

from inspect_ai import eval
from inspect_ai.model import ModelOutput, ModelUsage, get_model


def scripted(calls):
    def answer(messages, *_):
        turn = sum(message.role == "assistant" for message in messages)
        if turn < len(calls):
            output = ModelOutput.for_tool_call("scripted", *calls[turn])
        else:
            output = ModelOutput.from_content("scripted", "Done.")
        output.usage = ModelUsage()  # Otherwise Inspect downloads a tokenizer to count with.
        return output

    return get_model("mockllm/scripted", custom_outputs=answer, memoize=False)


for task, calls, options in json.load(sys.stdin):
    (log,) = eval(task, model=scripted(calls), display="none", log_dir=str(Path("logs").absolute()), **options)
    print(log.location)
