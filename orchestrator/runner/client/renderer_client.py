"""The renderer client, through which training, evals, the gateway and the judge all reach the policy.

It renders messages to token ids, has a worker sample from those, and parses the sampled ids into a reply.
Workers never see text, and a later prompt extends the sampled ids, so what was sampled is what is trained.
"""

import datetime
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from inference.client import RequestRefused, WorkerUnavailable
from orchestrator.runner.client.endpoint_chat import EndpointChat
from orchestrator.runner.client.rendering import PolicyModels, template_args_of
from orchestrator.runner.client.router import GroupAffinity, Router, Sampled
from orchestrator.runner.client.session import ChatClient, ModelFailed, Session, SessionConfig, TurnOptions
from paceline._core.arrays import ROUTED_EXPERTS, TokenArray, ints, pack_floats, pack_ints
from paceline._core.config.schema import Config, EndpointConfig, EnvConfig, EvalEnvConfig
from paceline._core.http_session import http_session
from paceline._core.records import Turn
from paceline._core.reply import Message, Reply, ToolSchema
from paceline.episode import EpisodeLimit
from renderer import Renderer
from renderer.conversation import Conversation, Prompt
from renderer.errors import FarTooLong
from renderer.stop_strings import tokens_through_stop
from renderer.tool_choice import ToolChoice


class RendererClient:
    """Owns a process's renderers, its router and its HTTP session. Tell `router` which workers serve."""

    def __init__(
        self,
        config: Config,
        run_id: str,
        today: datetime.date,
        on_worker_failure: Callable[[str], None] = lambda url: None,
    ) -> None:
        self.config = config
        self.model_name = config.model.name
        """What the gateway calls the policy."""
        self.models = PolicyModels(config, today)
        stop_ids = self.models.load().stop_ids if config.samples_for_itself else ()
        self.http = http_session()
        self.router = Router(self.http, run_id, list(stop_ids), on_worker_failure)

    async def aclose(self) -> None:
        await self.http.close()

    @property
    def renderer(self) -> Renderer:
        """The run's own. An env with other template arguments has another."""
        return self.models.of(None).renderer

    def open_session(
        self,
        seed: int,
        affinity: GroupAffinity,
        env: EnvConfig | None = None,
        max_turns: int | None = None,
        is_training: bool = False,
    ) -> Session:
        """Start one episode's chats, with the sampling and the template arguments of `env`."""
        chat: ChatClient
        if env and (endpoint := self.endpoint_of(env)):
            chat = EndpointChat(self.http, endpoint, env.template_args, self.models.of(env))
        else:
            chat = RenderedChat(self, self.models.of(env).renderer, affinity)
        sampling = self.config.sampling(env) if env else self.config.train.sampling
        template_args = template_args_of(self.config, env)
        return Session(chat, SessionConfig(sampling, max_turns, is_training, template_args), seed)

    def endpoint_of(self, env: EnvConfig) -> EndpointConfig | None:
        """Return the outside endpoint that plays the policy in an eval env, if it has one."""
        if isinstance(env, EvalEnvConfig) and env.endpoint:
            return replace(env.endpoint, model=env.endpoint.model or self.config.model.name)
        return None

    async def sample(
        self,
        prompt: list[int],
        options: TurnOptions,
        affinity: GroupAffinity,
        routing_start: int | None = None,
    ) -> Sampled:
        """Have a worker continue `prompt`, as far as the options and the context allow."""
        room = self.config.model.max_length - len(prompt)
        if room <= 0:
            raise _context_limit(self.config, str(len(prompt)))
        sampling = replace(options.sampling, max_tokens=min(room, options.sampling.max_tokens or room))
        try:
            sampled = await self.router.generate(
                prompt, options._replace(sampling=sampling), affinity, routing_start
            )
        except (WorkerUnavailable, RequestRefused) as error:
            raise ModelFailed(str(error)) from error
        sampled.truncate(tokens_through_stop(sampled.token_ids, sampling.stop, self.renderer.decode))
        return sampled


class RenderedChat:
    """One session's chats with the run's workers. Its conversation keeps the ids of earlier turns."""

    def __init__(self, client: RendererClient, renderer: Renderer, affinity: GroupAffinity) -> None:
        self._client, self._renderer, self._affinity = client, renderer, affinity
        self._conversation = Conversation(renderer, affinity.openings, client.config.model.max_length)
        self._routed_tokens: list[int] = []
        """For each turn, how many tokens it and its ancestors have the routing of."""

    async def answer(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, options: TurnOptions
    ) -> Turn:
        config = self._client.config
        await self._client.router.admit_chat(options.deadline)
        prompt = self._prompt(messages, tools, options.tool_choice)
        routed = 0 if prompt.parent is None else self._routed_tokens[prompt.parent]
        routing_start = routed if config.trainer.router_replay and options.is_trained else None
        sampled = await self._client.sample(prompt.ids, options, self._affinity, routing_start)
        reply = self._conversation.finish(prompt, sampled.token_ids, options.sampling.stop)
        self._routed_tokens.append(routed + sum(map(len, sampled.routing)))
        turn = turn_of(prompt, sampled.token_ids, reply, options.sampling.temperature)
        turn.logprobs, turn.versions = pack_floats(sampled.logprobs), pack_ints(sampled.versions)
        if sampled.routing:
            turn.arrays = {ROUTED_EXPERTS: TokenArray.of(np.concatenate(sampled.routing))}
        return turn

    def full_text(self, turn: Turn) -> str:
        prompt, sampled = ints(turn.new_prompt_ids).tolist(), ints(turn.token_ids).tolist()
        start = len(prompt) - turn.forced_tokens
        return self._renderer._full_text(prompt[start:] + sampled, prompt[:start])

    def count_tokens(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, choice: ToolChoice
    ) -> int:
        return len(self._prompt(messages, tools, choice).ids)

    def _prompt(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, choice: ToolChoice
    ) -> Prompt:
        config = self._client.config
        try:
            return self._conversation.prompt(messages, tools, choice)
        except FarTooLong:
            raise _context_limit(config, f"more than {config.model.max_length}") from None


def turn_of(prompt: Prompt, token_ids: list[int], reply: Reply, temperature: float) -> Turn:
    return Turn(
        parent=prompt.parent,
        new_prompt_ids=pack_ints(prompt.ids[prompt.shared :]),
        token_ids=pack_ints(token_ids),
        temperature=temperature,
        reply=reply,
        forced_tokens=prompt.forced,
        branch_reason=prompt.branch_reason,
        messages=[message.in_openai_form() for message in prompt.new_messages],
        tools=prompt.tools if prompt.parent is None else [],
    )


def _context_limit(config: Config, tokens: str) -> EpisodeLimit:
    return EpisodeLimit(
        "context",
        f"This model's maximum context length is {config.model.max_length} tokens. "
        f"However, your messages resulted in {tokens} tokens.",
    )
