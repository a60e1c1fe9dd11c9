"""The trainer's loop. On SIGTERM to any rank, all save and exit.

After a restart it replays the steps since its checkpoint. A replay is not bit-exact, and a version's number
must never name two sets of weights, so replayed steps publish nothing. Each has the settings that it first
had: where they change, the trainer saves, and builds its learner anew.
"""

import functools
import gc
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import msgspec

from paceline._core.config.schema import Config
from paceline._core.process.heartbeat import Heartbeat
from paceline._core.runfolder.files import remove_partial_folders
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import register
from paceline._core.runfolder.settings import with_changes
from paceline._core.runfolder.step_settings import History
from paceline._core.runfolder.versions import newest_checkpoint, newest_version
from trainer.balancing import MicroBatches
from trainer.checkpoints import Checkpoints
from trainer.earlier_loss import runnable_settings
from trainer.keeping import Keeper
from trainer.learner import Learner
from trainer.learning_rate import learning_rate
from trainer.metrics import TrainerMetrics
from trainer.publishing import Publisher
from trainer.ranks import Ranks
from trainer.relay import start_relay
from trainer.rounds import (
    Command,
    EndOfStep,
    Interruption,
    PublishWhole,
    Round,
    Save,
    SaveAndExit,
    Wait,
    commands,
)
from trainer.sample_receiver import SampleReceiver

log = logging.getLogger(__name__)

_WAKE_EVERY_S = 0.5


class Trainer:
    """One rank of the trainer. The first rank receives the samples and gives commands, which all run."""

    def __init__(
        self, config: Config, folder: RunFolder, stop: threading.Event, metrics: TrainerMetrics
    ) -> None:
        self._config, self._folder, self._stop, self._metrics = config, folder, stop, metrics
        self._heartbeat = Heartbeat()
        self._ranks = ranks = Ranks()
        self._commanded_at = time.monotonic()
        start_relay(ranks, stop)
        if ranks.is_first:
            remove_partial_folders(folder.weights)
            remove_partial_folders(folder.checkpoints)
        self._replay_until = int(ranks.broadcast(b"%d" % newest_version(folder)))
        self._checkpoints = Checkpoints(folder, ranks, config.trainer.keep_checkpoints, self._replay_until)
        self._keeper = Keeper(folder, ranks, self._replay_until)
        self._step = self._saved_step = self._checkpoints.newest_intact()
        history = History.planned(folder, config, self._replay_until + 1).encode() if ranks.is_first else b""
        self._history = History.decode(ranks.broadcast(history))
        self._receiver: SampleReceiver | None = None
        if ranks.is_first:
            silence_s = config.orchestrator.silence_s
            self._receiver = SampleReceiver(folder, self._step + 1, self._replay_until, silence_s)
        self._loss_code = ExitStack()
        self._whole_step = 0
        self._load()

    def _load(self) -> None:
        """Builds the learner for the next step, from the checkpoint of the last."""
        config, ranks = self._config, self._ranks
        self._period = self._history.period_of(self._step + 1)
        settings = self._loss_code.enter_context(runnable_settings(self._history, self._period))
        restore = functools.partial(self._checkpoints.load, step=self._step) if self._step else None
        self._learner = Learner(settings.applied_to(config), ranks, restore)
        if self._step:
            log.info("loaded the checkpoint of step %d", self._step)
        on_published = self._receiver.announce if self._receiver else lambda version: None
        self._publisher = Publisher(self._learner.policy, config, ranks, on_published)

    def _reload_if_settings_change(self) -> None:
        if self._history.period_of(self._step + 1) is self._period:
            return
        log.info("the settings change at step %d", self._step + 1)
        self._save(self._checkpoints.save)
        self._wait_for_writers()
        self._ranks.barrier()
        del self._learner, self._publisher
        gc.collect()  # two models may not fit
        self._loss_code.close()
        with self._metrics.during("start"):
            self._load()

    def run(self) -> None:
        self._metrics.begin(self._step, self._replay_until)
        for command in self._commands():
            self._publisher.raise_if_failed()  # or the other ranks' publishers would wait for this one
            if isinstance(command, Round):
                with self._metrics.during("passes"):
                    self._learner.accumulate(command.micro_batches[self._learner.policy.parallel.group])
            elif isinstance(command, EndOfStep):
                assert command.lr is not None
                with self._metrics.during("publish"):
                    self._finish_step(command.lr, command.held_out)
                if self._step >= self._config.run.steps:
                    break
                self._reload_if_settings_change()  # before the next rounds, whose size may change too
            elif isinstance(command, Save):
                self._save(self._checkpoints.save_in_background)
            elif isinstance(command, PublishWhole):
                self._publish_whole()
            elif isinstance(command, SaveAndExit):
                break
        self._save(self._checkpoints.save)
        self._wait_for_writers()
        self._loss_code.close()
        self._ranks.barrier()

    def _commands(self) -> Iterator[Command]:
        """The first rank makes the commands from the sample stream, and broadcasts them to the others."""
        ranks, config = self._ranks, self._config
        if not self._receiver:
            while True:
                yield msgspec.msgpack.decode(ranks.broadcast(b""), type=Command)
        max_length, replay_until = config.model.max_length, self._replay_until
        stream = commands(
            self._receiver, lambda: self._learner.balancer, max_length, self._interruption, replay_until
        )
        for command in stream:
            if self._stop.is_set():  # a step's last rounds may take longer than a grace period
                command = SaveAndExit()
            elif isinstance(command, EndOfStep) and command.lr is None:
                command.lr = learning_rate(self._live_config.trainer, self._step + 1, config.run.steps)
            ranks.broadcast(msgspec.msgpack.encode(command))
            yield command
            self._commanded_at = time.monotonic()
            self._heartbeat.beat()

    @property
    def _live_config(self) -> Config:
        """With what `paceline set` has changed, of which only the first rank hears."""
        return with_changes(self._config, self._receiver.steering.changes if self._receiver else ())

    def _interruption(self) -> Interruption | None:
        self._heartbeat.beat()
        self._publisher.raise_if_failed()
        self._checkpoints.raise_if_failed()
        if self._stop.is_set():
            return SaveAndExit()
        if self._receiver and self._saved_step < self._receiver.steering.checkpoint <= self._step:
            return Save()
        is_up_to_date = self._step >= self._replay_until
        if (
            self._receiver
            and is_up_to_date
            and self._whole_step < self._receiver.steering.whole <= self._step
        ):
            return PublishWhole()
        return Wait() if time.monotonic() - self._commanded_at > _WAKE_EVERY_S else None

    def _finish_step(self, lr: float, held_out: dict[str, list[MicroBatches]]) -> None:
        self._publisher.wait()
        config = self._config
        self._step += 1
        with self._metrics.during("optimizer"):
            result = self._learner.step(lr)
        with self._metrics.during("passes"):
            result.held_out_loss = {env: self._learner.cross_entropy(each) for env, each in held_out.items()}
        self._metrics.count_step(self._step, result)
        if self._step == self._replay_until + 1 and self._ranks.is_first:
            self._history.record(self._folder)
        is_kept = self._keeper.keeps(self._step, self._live_config)
        if self._step > self._replay_until:
            self._publisher.publish(self._step, result)
        is_due = is_kept or self._step % config.trainer.checkpoint_every == 0
        if is_due and self._step < config.run.steps:
            self._save(self._checkpoints.save_in_background)
        if config.eval.due_at(self._step):
            self._publish_whole()

    def _publish_whole(self) -> None:
        """Makes sure that the last step's version is on disk whole, and not only as a patch."""
        if self._step >= self._replay_until and self._step > self._whole_step:
            self._whole_step = self._step
            self._publisher.add_whole(self._step)

    def _wait_for_writers(self) -> None:
        self._checkpoints.wait()
        self._publisher.wait()

    def _save(self, save: Callable[[dict[str, Any], int], None]) -> None:
        self._publisher.wait()  # a checkpoint ahead of the versions would leave one unpublished for good
        if self._step > self._saved_step:
            log.info("saving the checkpoint of step %d", self._step)
            self._publish_whole()
            with self._metrics.during("checkpoint"):
                save(self._learner.state(), self._step)
            self._saved_step = self._metrics.saved_step = self._step


def main(config: Config) -> None:
    folder, stop = RunFolder(config.run.dir), threading.Event()
    metrics = TrainerMetrics(config.trainer)
    register(folder, "trainer", url=metrics.url, index=metrics.node)
    if newest_checkpoint(folder) < config.run.steps:
        trainer = Trainer(config, folder, stop, metrics)
        # Only now: while it loads there is nothing to save, and no reason to use up a grace period.
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        trainer.run()
