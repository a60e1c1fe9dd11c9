"""The client of a teacher: any vLLM server, or one of our own engines."""

import msgspec

from inference.client import PATIENT, RequestRefused, WorkerClient, WorkerUnavailable
from inference.protocol import GENERATE, GenerateRequest, PromptLogprob, SamplingParams


class _Scored(msgspec.Struct):
    prompt_logprobs: list[dict[int, PromptLogprob] | None]


class _Completion(msgspec.Struct):
    choices: list[_Scored]


class _Text(msgspec.Struct):
    prompt: str


class TeacherClient(WorkerClient):
    """Scores token ids, and shows what they mean to the server."""

    _has_token_route = True

    async def logprobs(self, token_ids: list[int]) -> list[float]:
        """The logprob of each token after the first, at temperature 1."""
        entries = (await self._scored(token_ids)).prompt_logprobs
        try:
            pairs = zip(token_ids[1:], entries[1:], strict=True)
            logprobs = [(entry or {})[token].logprob for token, entry in pairs]
        except (KeyError, ValueError):
            raise WorkerUnavailable(f"{self.url} did not score the tokens that it was given") from None
        if max(logprobs, default=0) > 1e-3:
            raise WorkerUnavailable(f"{self.url} gives logits; start it without --logprobs-mode")
        return logprobs

    async def text_of(self, token_ids: list[int]) -> str:
        return (await self._call("POST", "/detokenize", {"tokens": token_ids}, _Text)).prompt

    async def _scored(self, token_ids: list[int]) -> _Scored:
        if self._has_token_route:
            params = SamplingParams(max_tokens=1, temperature=0.0, prompt_logprobs=0)
            request = GenerateRequest(token_ids=token_ids, sampling_params=params)
            try:
                return await self._call("POST", GENERATE, request, _Scored, PATIENT)
            except RequestRefused as error:
                if error.status not in (403, 404):
                    raise
                self._has_token_route = False  # vLLM has it only with --enable-scale-out
        body = {"prompt": token_ids, "max_tokens": 1, "temperature": 0.0, "prompt_logprobs": 0}
        return (await self._call("POST", "/v1/completions", body, _Completion, PATIENT)).choices[0]
