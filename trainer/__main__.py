"""One rank's process: `torchrun ... -m trainer CONFIG`. On SIGTERM it saves and exits.

After a restart it replays the steps since its checkpoint. A replay is not bit-exact, and a version's number
must never name two sets of weights, so replayed steps publish nothing.
"""

import logging
import signal
import threading
from collections.abc import Iterator

import msgspec
import torch

from paceline.config.schema import Config
from paceline.hub import model_folder
from paceline.models.loading import compute_dtype, load_model
from paceline.role import run_role
from paceline.runfolder.files import remove_partial_folders
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.registry import register
from paceline.runfolder.versions import newest_checkpoint, newest_version
from trainer.checkpoints import load_checkpoint, save_checkpoint
from trainer.feed import Feed
from trainer.learner import Learner
from trainer.publishing import Publisher
from trainer.ranks import Ranks
from trainer.rounds import EndOfStep, Order, Round, orders
from trainer.sharding import shard

log = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}


class Trainer:
    def __init__(self, config: Config, folder: RunFolder, stop: threading.Event) -> None:
        self._config, self._folder, self._stop = config, folder, stop
        self._ranks = ranks = Ranks()
        if ranks.is_first:
            remove_partial_folders(folder.weights)
            remove_partial_folders(folder.checkpoints)
        self._step = self._saved_step = int(ranks.share(b"%d" % newest_checkpoint(folder)))
        self._replay_until = int(ranks.share(b"%d" % newest_version(folder)))
        self._feed = Feed(folder, self._step + 1, self._replay_until) if ranks.is_first else None

        base_model, dtype = model_folder(config.model.name), compute_dtype(config.model, ranks.device)
        model = load_model(base_model, torch.float32)
        shard(model, ranks, dtype)
        self._learner = Learner(model, ranks, config.trainer)
        if self._step:
            load_checkpoint(self._learner.state(), folder, self._step, ranks)
            log.info("loaded the checkpoint of step %d", self._step)
        on_published = self._feed.announce if self._feed else None
        self._publisher = Publisher(self._learner, folder, base_model, dtype, on_published)

    def run(self) -> None:
        for order in self._orders():
            if isinstance(order, Round):
                self._learner.accumulate(order.micro_batches[self._ranks.rank])
            elif isinstance(order, EndOfStep):
                self._finish_step()
                if self._step >= self._config.run.steps:
                    break
            else:
                break
        self._save()

    def _orders(self) -> Iterator[Order]:
        """The first rank decides, and tells the others."""
        ranks, config = self._ranks, self._config
        if not self._feed:
            while True:
                yield msgspec.msgpack.decode(ranks.share(b""), type=Order)
        limit = config.trainer.micro_batch_tokens or _MICRO_BATCH_TOKENS[ranks.device.type]
        for order in orders(self._feed, ranks.count, limit, self._should_leave):
            ranks.share(msgspec.msgpack.encode(order))
            yield order

    def _should_leave(self) -> bool:
        self._publisher.raise_if_failed()
        return self._stop.is_set()

    def _finish_step(self) -> None:
        self._publisher.wait()
        result = self._learner.step()
        self._step += 1
        if self._step > self._replay_until:
            self._publisher.publish(self._step, result)
        if self._step % self._config.trainer.checkpoint_every == 0:
            self._save()

    def _save(self) -> None:
        self._publisher.wait()  # a checkpoint ahead of the versions would leave one unpublished for good
        if self._step > self._saved_step:
            save_checkpoint(self._learner.state(), self._folder, self._step, self._ranks)
            self._saved_step = self._step
            log.info("saved the checkpoint of step %d", self._step)


def main(config: Config) -> None:
    folder, stop = RunFolder(config.run.dir), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    register(folder, "trainer")
    if newest_checkpoint(folder) < config.run.steps:
        Trainer(config, folder, stop).run()


if __name__ == "__main__":
    run_role(main)
