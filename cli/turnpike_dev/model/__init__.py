"""A model that does what the prompt scripts, so that the real agent CLIs run with no key and no network.

    with ScriptedModel() as model:
        environment = agent_environment(home, model.url)
        prompt = script({"shell": "echo hi"}, {"text": "done"})

Each step answers one request. Its keys combine:

    text, repeat, chunks, delay     `chunks` deltas of `text * repeat`, `delay` seconds after each
    thinking                        reasoning before the rest of the answer
    tool, input, namespace          a tool call; some of Codex's tools have a namespace
    shell                           a command, through the agent's own shell tool
    tools                           parallel calls, each `{"tool", "input"}` or `{"shell"}`
    error, times, retry_after       an HTTP status: always, or `times` times and then the rest of the step
    hold                            no answer until `model.release(name)`

With no script, or past its end, the answer is "reply N": N is one more than the model's answers in the history.
"""

from turnpike_dev.model.scripts import script
from turnpike_dev.model.server import ModelRequest, ScriptedModel

__all__ = ["ModelRequest", "ScriptedModel", "script"]
