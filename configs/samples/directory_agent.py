"""The `directory` task, played by an ordinary agent of the openai-agents library."""

from paceline.envs.directory import Directory

INSTRUCTIONS = "Call a tool, then answer in one word."
WORKED_EXAMPLE = [
    {"role": "user", "content": "What is the city of Max?"},
    {"type": "function_call", "call_id": "example", "name": "get_city", "arguments": '{"name": "Max"}'},
    {"type": "function_call_output", "call_id": "example", "output": "Denver"},
    {"role": "assistant", "content": "Denver"},
]


class DirectoryAgent(Directory):
    def start(self):
        import agents  # here, so that the config can be checked on a machine without it

        agents.set_tracing_disabled(True)  # or it would send every episode to OpenAI

    async def play(self, episode):
        import agents
        import openai

        person = episode.task.info

        def look_up(name, field):
            if name != person["name"]:
                return f"Error: nobody is called {name}"
            episode.state["found"] = True
            return person[field]

        @agents.function_tool
        def get_city(name: str) -> str:
            """The city of a person."""
            return look_up(name, "city")

        @agents.function_tool
        def get_job(name: str) -> str:
            """The job of a person."""
            return look_up(name, "job")

        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            model = agents.OpenAIResponsesModel("policy", client)
            agent = agents.Agent("clerk", instructions=INSTRUCTIONS, tools=[get_city, get_job], model=model)
            await agents.Runner.run(agent, [*WORKED_EXAMPLE, episode.task.prompt[-1]])
