"""A real learner that publishes versions, and the fleet's `Worker` that takes them to a real engine."""

import asyncio
import contextlib
import dataclasses

from msgspec.structs import replace

from inference.client import WorkerClient
from inference.sender import Sender
from orchestrator.daemon.fleet.chains import Chains
from orchestrator.daemon.fleet.handshake import handshake
from orchestrator.daemon.fleet.transports import BroadcastTransport, FileTransport
from orchestrator.daemon.fleet.worker import Worker
from paceline._core.http_session import http_session
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import register, registered
from paceline._core.runfolder.versions import StoredVersions, remove_old_versions
from tests.support.learners import one_rank
from tests.support.requests import PROMPT
from tests.support.runs import Run, wait_until
from tests.support.samples import random_samples
from tests.support.workers import serving
from trainer.learner import Learner
from trainer.publishing import Publisher


@contextlib.contextmanager
def started_vllm(home, model, *settings):
    """Its URL. Its run folder is `home / "run"`."""
    with Run(home, model, "inference.engine=vllm", *settings) as run:
        worker = run.start(command="worker")
        wait_until(lambda: registered(run.folder, "worker") or worker.poll() is not None, seconds=600)
        assert worker.poll() is None
        yield registered(run.folder, "worker")[0].url
        worker.terminate()
        worker.wait()


class Versions:
    def __init__(self, config):
        self.config, self.folder = config, RunFolder(config.run.dir)
        self.run_id = self.folder.claim(config).id
        self.newest, self.kept = 0, set()
        self.learner = Learner(config, one_rank())
        self.set_deltas(config.inference.deltas)

    def set_deltas(self, deltas):
        """Like a restart of the trainer, this makes the next version whole."""
        self.config = replace(self.config, inference=replace(self.config.inference, deltas=deltas))
        self._publisher = Publisher(self.learner.policy, self.config, one_rank(), lambda version: None)

    async def train(self, samples, lr):
        """Takes a step and publishes it. Only what its chain needs stays on disk."""
        await asyncio.to_thread(self._train, samples, lr)
        return self.newest

    def _train(self, samples, lr):
        self.learner.accumulate(samples)
        self.newest += 1
        self._publisher.publish(self.newest, self.learner.step(lr))
        self._publisher.wait()
        remove_old_versions(self.folder, self.newest, self.kept, held=[self.newest - 1])

    def add_whole(self):
        self._publisher.add_whole(self.newest)
        self._publisher.wait()


@dataclasses.dataclass
class Updater:
    versions: Versions
    worker: Worker

    async def update(self):
        """As the fleet does it: a worker that fails is taken out, and enlisted afresh by the next call."""
        worker, versions = self.worker, self.versions
        try:
            if worker.version is not None:
                return await worker.move_to(versions.newest)
            found = await handshake(worker.client, versions.config, versions.run_id)
            worker.ranks = found.ranks
            return await worker.register(found, versions.newest)
        except Exception:
            worker.version = None
            raise


@contextlib.asynccontextmanager
async def updating(versions, url, transport):
    folder = versions.folder
    async with http_session() as http, serving(Sender(versions.config).app) as sender_url:
        register(folder, "sender", url=sender_url)
        way = (
            BroadcastTransport(folder)
            if transport == "broadcast"
            else FileTransport(folder, versions.config.model.name)
        )
        updater = Updater(versions, Worker(WorkerClient(http, url), way, Chains(folder), versions.run_id))
        await updater.update()
        yield updater


async def assert_patches_equal_a_whole_load(versions, url, transport, lr):
    """Goes by the engine's own checksums of its memory, and by logprobs, for what it derives from that."""
    versions.set_deltas(True)
    async with updating(versions, url, transport) as updater:
        client, seen = updater.worker.client, []
        for _ in range(3):
            await versions.train(random_samples(versions.newest), lr)
            await updater.update()
            seen.append(await client.checksums())
        assert versions.newest not in StoredVersions(versions.folder).wholes
        logprobs = await client.prompt_logprobs(PROMPT)
        versions.add_whole()
        updater.worker.version = None
        await updater.update()
        assert await client.prompt_logprobs(PROMPT) == logprobs
        assert seen[0] != seen[1] != seen[2] == await client.checksums()
    versions.set_deltas(False)


async def plant_fault(client, pattern, rank=0):
    """Makes one rank of the tests' vLLM leave out the tensors that match, and say nothing. "" mends it."""
    await client._rpc("leave_out_tensors", pattern=pattern, rank=str(rank))
