"""Agents of real frameworks, each with its library's defaults and one tool. A question in, an answer out."""

import asyncio
import importlib
import json
import os

import openai

from paceline import Env, Task

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)

_SLOW_IMPORTS = (
    "agents",
    "langchain.agents",
    "langchain_openai",
    "pydantic_ai.models.anthropic",
    "pydantic_ai.models.openai",
    "smolagents",
)
QUESTION = "How high is the tide at Brest?"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def tide(port: str) -> str:
    """The height of the tide.

    Args:
        port: Where to look.
    """
    return f"7 m at {port}"


def _address(episode):
    return {"base_url": episode.sdk_env["OPENAI_BASE_URL"], "api_key": episode.sdk_env["OPENAI_API_KEY"]}


def _anthropic_address(episode):
    return {
        "base_url": episode.sdk_env["ANTHROPIC_BASE_URL"],
        "api_key": episode.sdk_env["ANTHROPIC_API_KEY"],
    }


async def openai_agents(episode, streamed=False, **options):
    import agents

    async with openai.AsyncOpenAI(**_address(episode)) as client:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        agent = agents.Agent("pilot", tools=[agents.function_tool(tide)], **options)
        if not streamed:
            return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def pydantic_ai(episode, streamed=False, name="openai:policy", **options):
    from pydantic_ai import Agent
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def watch(context, events):
        async for _ in events:
            pass

    is_openai = name.startswith("openai")
    provider = (
        OpenAIProvider(**_address(episode)) if is_openai else AnthropicProvider(**_anthropic_address(episode))
    )
    async with Agent(infer_model(name, lambda _: provider), tools=[tide], **options) as agent:
        return (await agent.run(QUESTION, event_stream_handler=watch if streamed else None)).output


async def pydantic_ai_on_messages(episode, streamed=False, **options):
    return await pydantic_ai(episode, streamed, "anthropic:policy", **options)


async def smolagents(episode, streamed=False):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel("policy", api_base=episode.base_url, api_key=episode.api_key)
    agent = ToolCallingAgent([tool(tide)], model, stream_outputs=streamed, verbosity_level=-1)
    with model.client:
        return await asyncio.to_thread(agent.run, QUESTION)


async def langgraph(episode, streamed=False, **options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    graph = create_agent(
        ChatOpenAI(model="policy", streaming=streamed, **_address(episode)), [tide], **options
    )
    state = await graph.ainvoke({"messages": [{"role": "user", "content": QUESTION}]})
    return state.get("structured_response") or state["messages"][-1].content


async def anthropic_sdk(episode, streamed=False):
    import anthropic

    async def call(port: str) -> str:
        return tide(port)

    async with anthropic.AsyncAnthropic(**_anthropic_address(episode)) as client:
        runner = client.beta.messages.tool_runner(
            model="policy",
            max_tokens=1024,
            tools=[anthropic.beta_async_tool(call, name="tide", description="The height of the tide.")],
            messages=[{"role": "user", "content": QUESTION}],
            stream=streamed,
        )
        return (await runner.until_done()).content[-1].text


async def openai_responses(episode, streamed=False):
    request = {"model": "policy", "tools": [{"type": "function", "name": "tide", "parameters": SCHEMA}]}
    turn = {"input": QUESTION}
    async with openai.AsyncOpenAI(**_address(episode)) as client:
        while True:
            if streamed:
                async with client.responses.stream(**request, **turn) as stream:
                    response = await stream.get_final_response()
            else:
                response = await client.responses.create(**request, **turn)
            results = []
            for call in (item for item in response.output if item.type == "function_call"):
                output = {"tide": tide}[call.name](**json.loads(call.arguments))
                results.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
            if not results:
                return response.output_text
            turn = {"input": results, "previous_response_id": response.id}


AGENTS = [
    openai_agents,
    pydantic_ai,
    pydantic_ai_on_messages,
    smolagents,
    langgraph,
    anthropic_sdk,
    openai_responses,
]


class EveryFramework(Env):
    """Has a task for each agent. The reward is arbitrary, so that random weights get a signal."""

    max_turns = 2

    def start(self):
        for name in _SLOW_IMPORTS:  # in a thread: in `play` they would block the runner
            importlib.import_module(name)

    def tasks(self, split):
        return [Task(id=agent.__name__, prompt=QUESTION) for agent in AGENTS]

    async def play(self, episode):
        await globals()[episode.task.id](episode)

    async def score(self, episode):
        return sum(episode.full_reply.encode()) % 101 / 100
