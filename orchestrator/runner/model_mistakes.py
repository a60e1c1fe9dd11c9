"""Tells an exception with which an agent gives up on the model from a fault of the env's.

The first must be scored, or the mistake would cost the model nothing. The second must not be.
"""

import json
import subprocess
from typing import Any

from orchestrator.runner.client.session import GatewayReply, Session
from orchestrator.runner.gateway.unreadable_calls import STAND_IN
from paceline._core.errors import RetryableError, comes_from, text_of
from paceline._core.reply import ToolCall

# By package and class, since Paceline imports none of these.
_TURN_LIMITS = {
    "agents.MaxTurnsExceeded",
    "langgraph.GraphRecursionError",
    "pydantic_ai.UsageLimitExceeded",
    "smolagents.AgentMaxStepsError",
}
_BLAME_THE_MODEL = _TURN_LIMITS | {
    "agents.ModelBehaviorError",
    "langchain.StructuredOutputError",
    "langchain_core.OutputParserException",
    "openai.LengthFinishReasonError",
    "pydantic_ai.UnexpectedModelBehavior",
    "smolagents.AgentParsingError",
}
_PARSING_ERRORS = {"json.JSONDecodeError", "msgspec.DecodeError", "pydantic_core.ValidationError"}
_JSON_TYPES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
}


def passes_on_mistake(error: BaseException, session: Session) -> bool:
    """Whether `error` blames the model, or is what the flaws of the agent's last reply would cause."""
    if isinstance(error, RetryableError):
        return False
    return comes_from(error, lambda each: any(_explains(given, each) for given in session.gateway_replies))


def _explains(given: GatewayReply, error: BaseException) -> bool:
    if _is_one_of(error, _BLAME_THE_MODEL):
        return True
    reply, names = given.reply, _misused_names(given)
    if _is_one_of(error, _PARSING_ERRORS):
        if names or reply.finish == "length":
            return True
        expects_json = given.wants_json and not reply.tool_calls
        if not isinstance(error, json.JSONDecodeError):
            return expects_json  # good JSON can still break the schema
        was_parsed = not reply.tool_calls and error.doc.strip() == reply.content
        return (expects_json or was_parsed) and not _is_json(reply.content)
    if isinstance(error, subprocess.CalledProcessError):  # all that is left of an agent in a process
        return bool(reply.malformed)
    text = text_of(error)
    if reply.malformed and STAND_IN in text:
        return True
    return any(f"'{name}'" in text or f'"{name}"' in text for name in names)


def is_agent_turn_limit(error: BaseException) -> bool:
    return comes_from(error, lambda each: _is_one_of(each, _TURN_LIMITS))


def _is_one_of(error: BaseException, classes: set[str]) -> bool:
    names = (f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__)
    return not classes.isdisjoint(names)


def _misused_names(given: GatewayReply) -> set[str]:
    """The tools that the reply calls and should not, and the arguments that it gets wrong."""
    functions = [tool.get("function", tool) for tool in given.tools]
    schemas = {function["name"]: function.get("parameters") or {} for function in functions}
    names = {STAND_IN} if given.reply.malformed else set()
    for call in given.reply.tool_calls:
        if call.name in schemas and given.tool_choice.name in (None, call.name):
            names |= _wrong_arguments(call, schemas[call.name])
        else:
            names.add(call.name)
    return names


def _wrong_arguments(call: ToolCall, schema: dict[str, Any]) -> set[str]:
    """Those that are missing, unknown or of another type. Nested values are not looked at."""
    properties, required = schema.get("properties"), schema.get("required")
    wrong = set(map(str, required)) - call.arguments.keys() if isinstance(required, list) else set()
    if isinstance(properties, dict):
        for name, value in call.arguments.items():
            kind = properties[name].get("type") if isinstance(properties.get(name), dict) else None
            is_unknown = name not in properties and not schema.get("additionalProperties")
            if is_unknown or not isinstance(value, _JSON_TYPES.get(str(kind), object)):
                wrong.add(name)
    return wrong


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
