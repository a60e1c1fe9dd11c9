"""Messages and tools for the tests, and what a model of each family would sample for a message."""

from renderer.messages import read_message
from tests.renderer.stand_ins import encode, load


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Runs {name}.", "parameters": schema},
    }


TOOLS = [
    tool("tide", port={"type": "string"}, days={"type": "integer"}),
    tool("save", text={"type": "string"}, data={"type": "object"}, flag={"type": "boolean"}),
]
SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(call_id="call00001", name="tide", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, **fields):
    return answer("", tool_calls=list(calls), **fields)


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def sample(family, message):
    """The ids that the family's own template writes for an assistant message, up to its stop."""
    renderer = load(family)
    writer = renderer._writer
    question = read_message(user("Go on."), 0)
    prompt = writer.write([question], TOOLS).partition("Go on.")[2]
    whole = writer.write([question, read_message(message, 1)], TOOLS, ask_for_reply=False).partition(
        "Go on."
    )[2]
    # Where the prompt opens reasoning or closes it at once, the history may print neither tag.
    start, end = writer.dialect.reasoning_tags
    header = prompt.partition(start)[0].partition(end)[0]
    text = whole.removeprefix(prompt if whole.startswith(prompt) else header).rstrip()
    if prompt.rstrip().endswith(start) and end not in text.partition("<tool_call>")[0]:
        text = end + text
    ids = renderer._writer.vocabulary.encode(text)
    if ids[-1] not in renderer.stop_ids:
        ids += encode(family, "<|observation|>" if message.get("tool_calls") else "<|user|>")
    return ids
