"""The policy as its own judge. No episode's session takes part, so nothing is recorded or trained."""

import itertools
import logging
import re

import msgspec

from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.client.session import ModelFailed, TurnOptions
from orchestrator.runner.stages.judge.prompt import Grade, JudgePrompt
from paceline._core.config.schema import JudgeModel, Sampling, SamplingOverride
from paceline._core.judges.asking import JudgeFailed, ask_until_valid
from paceline._core.reply import Message, Reply
from paceline._core.seeds import derive_seed

log = logging.getLogger(__name__)

_DEFAULT_SAMPLING = Sampling(temperature=0.0, max_tokens=4096)
_DECIMALS = 2


class PolicyJudge:
    """Grades one group through the renderer client."""

    def __init__(
        self, client: RendererClient, settings: JudgeModel, affinity: GroupAffinity, seed: int
    ) -> None:
        self._client, self._affinity, self._attempts = client, affinity, settings.attempts
        self._sampling = _DEFAULT_SAMPLING.overridden(msgspec.convert(settings.request, SamplingOverride))
        self._seeds = (derive_seed(seed, count) for count in itertools.count())

    async def grades(self, prompt: JudgePrompt, deadline: EpisodeDeadline) -> dict[str, Grade]:
        async def ask(messages: list[Message]) -> Reply:
            ids = self._client.renderer.render(messages)
            sampled = await self._sample(ids, self._sampling, deadline)
            return self._client.renderer.parse(sampled, prompt_ids=ids, stop=self._sampling.stop)

        try:
            return await ask_until_valid(ask, prompt.messages, prompt.read, self._attempts)
        except (JudgeFailed, ModelFailed) as error:
            grades = await self._fill_in(prompt, deadline)
            log.warning("the policy as a judge was asked for digits alone, after this: %s", error)
            return grades

    async def _fill_in(self, prompt: JudgePrompt, deadline: EpisodeDeadline) -> dict[str, Grade]:
        """In place of an endpoint's structured output: we write the JSON, and the model only its decimals."""
        renderer = self._client.renderer
        sampling = self._sampling.overridden(SamplingOverride(max_tokens=_DECIMALS))
        prompt_ids, grades, written = renderer.render(prompt.messages), {}, '{"scores": ['
        for name in prompt.ids:
            written += f'{{"trajectory_id": "{name}", "score": 0.'
            ids = prompt_ids + renderer.encode(written)
            text = renderer.decode(await self._sample(ids, sampling, deadline))
            if not (digits := re.match(r"[0-9]+", text)):
                raise JudgeFailed(f"the policy wrote no valid reply, and {text!r} in place of a score")
            grades[name] = Grade(name, float(f"0.{digits[0]}"))
            written += f"{digits[0]}}}, "
        return grades

    async def _sample(self, ids: list[int], sampling: Sampling, deadline: EpisodeDeadline) -> list[int]:
        max_length = self._client.config.model.max_length
        if len(ids) + _DECIMALS > max_length:
            raise JudgeFailed(
                f"the group takes {len(ids)} tokens to show, which leaves the policy no room to judge it "
                f"within model.max_length = {max_length}"
            )
        options = TurnOptions(sampling, next(self._seeds), deadline)
        return (await self._client.sample(ids, options, self._affinity)).token_ids
