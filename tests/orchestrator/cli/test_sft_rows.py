"""`paceline rollouts --dataset`, and its rows read back by the `dataset` env. The replies are scripted."""

import json

import pytest
from msgspec.structs import replace

from orchestrator.cli.rollouts import rollouts
from orchestrator.runner.client.renderer_client import turn_of
from orchestrator.runner.demonstrations import demonstration
from orchestrator.runner.samples import samples_of
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, GroupRecord
from renderer.conversation import Conversation
from tests.renderer import stand_ins
from tests.renderer.templates import HERMES
from tests.support.playing import envs_of
from tests.support.scripted_folders import ScriptedRun, at_an_endpoint, failed, scored

TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}
]
# With the line feed that this template writes, so that the sampled ids are the canonical ones.
CALL = '\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'


class Scripted:
    """An episode, recorded as the renderer client records one."""

    def __init__(self, **fields):
        self._conversation = Conversation(stand_ins.load(HERMES))
        self.episode = EpisodeRecord(**{"reward": 1.0, "advantage": 1.0} | fields)

    def chat(self, messages, said, tools=None, trained=True):
        prompt, ids = (
            self._conversation.prompt(messages, tools),
            stand_ins.encode(HERMES, said + HERMES.eos_token),
        )
        turn = turn_of(prompt, ids, self._conversation.finish(prompt, ids), 1.0)
        self.episode.turns.append(replace(turn, trained=trained))
        return turn.reply.message


def user(text):
    return {"role": "user", "content": text}


def saying(text, trained=True, **fields):
    scripted = Scripted(**fields)
    scripted.chat([user("Well?")], text, trained=trained)
    return scripted.episode


def written(run, path, **options):
    rollouts(run, dataset=path, **options)
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_the_rows_render_to_the_tokens_that_were_sampled(tmp_path):
    scripted = Scripted()
    history = [user("An example?"), {"role": "assistant", "content": "Not sampled."}, user("High tide?")]
    history.append(scripted.chat(history, CALL, TOOLS))
    history.append({"role": "tool", "tool_call_id": history[-1]["tool_calls"][0]["id"], "content": "12:40"})
    history.append(scripted.chat(history, "Let me think.", TOOLS, trained=False))
    scripted.chat([*history, user("So?")], "At 12:40, in Åre\u2028too.", TOOLS)
    scripted.chat([*history, user("Or else?")], "At noon.", TOOLS)
    scripted.chat([user("As the critic: was that right?")], "It was.")
    sampled = samples_of(GroupRecord(episodes=[scripted.episode]))
    run = ScriptedRun(tmp_path / "run")
    run.play([scripted.episode, saying("Worse.", reward=0.0)])
    rollouts(run.close().path, dataset=tmp_path / "best.jsonl")

    async with envs_of(tmp_path, {"path": "best.jsonl"}) as envs:
        live = envs["train"]
        records = [demonstration(task, live.env, stand_ins.load(HERMES), 4096) for task in live.tasks]
    taught = [sample for record in records for sample in samples_of(record)]
    assert len(taught) == 3
    assert {(each.token_ids, frozenset(memoryview(each.loss_positions).cast("i"))) for each in taught} == {
        (each.token_ids, frozenset(memoryview(each.loss_positions).cast("i"))) for each in sampled
    }


def test_which_episodes_are_taken(tmp_path, capsys):
    run = ScriptedRun(tmp_path / "run")
    run.play([saying("fair", reward=0.5), saying("cut", stop="length"), failed()], task="a")
    run.play([saying("good", reward=0.75), *scored(1.0)], task="a")
    run.play([saying("poor", reward=0.25), saying("bad", reward=0.0)], task="b")
    run.evaluate([saying("held", trained=False), at_an_endpoint("Far?", "Yes.")])
    path = run.close().path

    def replies(name, **options):
        return [row["messages"][-1] for row in written(path, tmp_path / name, **options)]

    def said(*texts):
        return [{"role": "assistant", "content": text} for text in texts]

    assert replies("best") == said("good", "poor")
    summary = capsys.readouterr().out
    assert "from 0.25 to 0.75" in summary and summary.count("Left out: 1 episodes") == 3
    assert replies("all", min_reward=0.5, per_task=0) == said("good", "fair")
    assert replies("evals", split="eval") == said("held")
    with pytest.raises(ConfigError, match="exists already"):
        replies("best")
    with pytest.raises(FatalError, match="nothing was written"):
        replies("none", min_reward=2)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["all", "best", "evals", "run"]
