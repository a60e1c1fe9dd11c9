"""Plays groups in this process, with a runner's own parts and real sockets, against a scripted worker."""

import contextlib
import datetime

import msgspec

from orchestrator.results.evals.fingerprint import EnvFingerprint
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.envs import LiveEnv
from orchestrator.runner.gateway.routes import open_gateway
from orchestrator.runner.gateway.sessions import EpisodeSessions
from orchestrator.runner.group import play_group
from orchestrator.runner.messages import Play
from orchestrator.runner.stages.judge.judging import Judges
from orchestrator.runner.stages.summary import summarize_group
from orchestrator.runner.stages.teacher import Teachers
from paceline import Env, Task
from paceline._core.config.schema import Config, EvalEnvConfig, TrainEnvConfig
from tests.renderer import stand_ins
from tests.renderer.templates import HERMES
from tests.support.workers import ScriptedWorker, serving

QUESTION = [{"role": "user", "content": "go"}]
MODEL = str(stand_ins.folder(HERMES))


def said(text):
    """Letter by letter where it can be, which is not how the tokenizer would encode it."""
    ids = []
    for token in stand_ins.encode(HERMES, text + HERMES.eos_token):
        piece = stand_ins.load(HERMES).decode([token])
        is_plain = piece.isascii() and piece not in HERMES.control_tokens
        ids += (
            [each for letter in piece for each in stand_ins.encode(HERMES, letter)] if is_plain else [token]
        )
    return ids


def in_turn(*texts):
    """A script that gives a conversation's nth reply the nth text, and the last one from then on."""

    def script(prompt):
        replies = stand_ins.load(HERMES).decode(prompt).count("<|im_start|>assistant") - 1
        return said(texts[min(replies, len(texts) - 1)])

    return script


def env_with(**hooks):
    async def score(self, episode):
        return 1.0

    return type("Scripted", (Env,), {"score": score} | hooks)()


class Stage:
    def __init__(self, client, worker, url, sessions, base_url):
        self.client, self.worker, self.url = client, worker, url
        self.config, self.router, self.renderer = client.config, client.router, client.renderer
        self.router.update({url: 0})
        self._sessions, self._base_url = sessions, base_url
        self.judges, self.teachers, self.waits = Judges(client), Teachers(client), []

    def session(self, seed=0, env=None, max_turns=None):
        session = self.client.open_session(seed, GroupAffinity(0), env, max_turns, is_training=True)
        return self._sessions.hosting(session, self._base_url)

    async def play(self, env, size=1, task=None, seed=0, **settings):
        config = msgspec.convert(
            {"env": "-"} | settings, EvalEnvConfig if "endpoint" in settings else TrainEnvConfig
        )
        tasks = [task or Task(id="t", prompt="go")]
        live = LiveEnv(env, config, tasks, contextlib.nullcontext(), EnvFingerprint(tasks=1))
        job = Play(group_id=1, split="train", env="-", task_index=0, size=size, version=0, seed=seed)
        judge = self.judges.for_group(config, GroupAffinity(0), job.seed)
        record = await play_group(
            job, live, lambda seed: self.session(seed, config, env.max_turns), lambda _: None, judge
        )
        if teacher := getattr(config, "teacher", None):
            await self.teachers.annotate(record, teacher, self.waits.append)
        self.summary = summarize_group(record, "train", self.config, getattr(config, "discount", 1.0))
        return record


@contextlib.asynccontextmanager
async def stage(script, max_length=4096, **tables):
    settings = {
        "run": {"dir": "-"},
        "model": {"name": MODEL, "max_length": max_length},
        "train": {"sampling": {"temperature": 0.7, "max_tokens": 200}},
    }
    client = RendererClient(msgspec.convert(settings | tables, Config), "run", datetime.date.today())
    worker, sessions = ScriptedWorker(script, "run-0"), EpisodeSessions()
    async with (
        serving(worker.app) as url,
        contextlib.aclosing(client),
        open_gateway(client, sessions) as base_url,
    ):
        yield Stage(client, worker, url, sessions, base_url)
