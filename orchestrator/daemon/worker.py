"""Brings one worker to a version, and shows that it holds it."""

import asyncio
import statistics

from inference.client import WorkerClient
from inference.protocol import INITIAL_LABEL
from orchestrator.labels import RELEASED, label, version_of
from paceline.config.schema import ModelConfig
from paceline.hub import model_folder
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.versions import Manifest, read_manifest, weights_digest


class Unsuitable(Exception):
    """The worker is not one that this run may use."""


class WrongWeights(Exception):
    pass


class Worker:
    def __init__(self, client: WorkerClient, folder: RunFolder, run_id: str, model: ModelConfig) -> None:
        self.client = client
        self.version: int | None = None
        """What it is shown to hold. While this is None it gets no traffic."""
        self.loading: int | None = None
        self._folder, self._run_id, self._model = folder, run_id, model
        self._digest: str | None = None

    async def move_to(self, version: int) -> None:
        self.loading = version
        try:
            if self.version is None and await self._handshake() and version == 0:
                await self.client.set_label(label(self._run_id, 0))
            else:
                await self._update(version)
            self.version = version
        finally:
            self.loading = None

    async def confirm(self) -> None:
        """A worker that was restarted on the same port has the base model again."""
        assert self.version is not None
        if (found := await self.client.label()) != label(self._run_id, self.version):
            raise WrongWeights(f"{self.client.url} now has the weights {found!r}")

    async def release(self) -> None:
        """Lets another run use it."""
        if self.version is not None:
            untouched = self.version == 0 and self.loading is None
            await self.client.set_label(INITIAL_LABEL if untouched else RELEASED)

    async def _handshake(self) -> bool:
        """Whether it is as it was started."""
        url, card = self.client.url, await self.client.model()
        if card.id != self._model.name:
            raise Unsuitable(f"the worker at {url} serves {card.id}, but model.name is {self._model.name}")
        if card.max_model_len and card.max_model_len < self._model.max_length:
            raise Unsuitable(
                f"the worker at {url} has a context of {card.max_model_len} tokens, "
                f"but model.max_length is {self._model.max_length}"
            )
        found = await self.client.label()
        if found not in (INITIAL_LABEL, RELEASED) and version_of(found, self._run_id) is None:
            raise Unsuitable(f"the worker at {url} belongs to another run ({found}); restart it to free it")
        return found == INITIAL_LABEL and not await self.client.is_paused()

    async def _update(self, version: int) -> None:
        manifest = await asyncio.to_thread(read_manifest, self._folder, version) if version else None
        if manifest and self.version is not None and manifest.digest == self._digest:
            await self.client.set_label(label(self._run_id, version))  # the step changed nothing
            return
        await self.client.pause("abort" if self.version is None else "keep")
        if manifest:
            await self.client.load_weights(self._folder.version(version))
            await self._check_digest(manifest)
        else:
            await self.client.load_weights(await asyncio.to_thread(model_folder, self._model.name))
        self._digest = manifest.digest if manifest else None
        await self.client.set_label(label(self._run_id, version))
        await self.client.resume()
        if manifest:
            await self._check_probe(manifest)

    async def _check_digest(self, manifest: Manifest) -> None:
        if weights_digest(await self.client.checksums()) != manifest.digest:
            raise WrongWeights(
                f"{self.client.url} loaded version {manifest.version}, but holds other weights than the "
                "trainer wrote; do both use the same model.dtype?"
            )

    async def _check_probe(self, manifest: Manifest) -> None:
        probe = manifest.probe
        pairs = zip(await self.client.prompt_logprobs(probe.token_ids), probe.logprobs, strict=True)
        gap = statistics.fmean(abs(theirs - ours) for theirs, ours in pairs)
        if not gap <= probe.tolerance:
            raise WrongWeights(
                f"{self.client.url} loaded version {manifest.version}, but its logprobs are {gap:.3g} "
                "from the trainer's"
            )
