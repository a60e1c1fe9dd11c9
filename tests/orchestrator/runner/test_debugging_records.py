"""What a record holds to show why an episode went as it did. The worker is scripted."""

import itertools

from orchestrator.results.ledger.aggregate import eval_line, step_line
from orchestrator.results.ledger.group import Group
from paceline import Score, Task
from paceline._core.records import conversation, decode_record, encode_record
from paceline._core.runfolder.versions import StepResult
from tests.support.stage import env_with, in_turn, said, stage

CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Oslo"}}</tool_call>'


def tide(port: str) -> str:
    """Gives the tide."""
    return "high"


def group_of(summary):
    return Group(id=1, split="train", env="a", draw=0, task_index=0, size=4, version=0, summary=summary)


async def test_score_and_the_record_have_the_whole_conversation():
    seen = []

    async def score(self, episode):
        await episode.chat([{"role": "user", "content": "a judge's question"}])
        seen.extend(episode.messages)
        episode.add_note("right tool")
        episode.add_note(2)
        return 1.0

    async with stage(in_turn(CALL, "High.")) as on:
        task = Task("t", "Tide?", answer={"tide": "high"})
        record = decode_record(encode_record(await on.play(env_with(tools=[tide], score=score), task=task)))
    (episode,) = record.episodes
    messages, tools = conversation(episode.turns, 1)
    assert [each["content"] for each in seen] == ["Tide?", "", "high", "High."]
    assert [(each["role"], each["content"], each.get("tool_calls")) for each in messages] == [
        (each["role"], each["content"], each.get("tool_calls")) for each in seen
    ]
    assert tools[0]["function"]["name"] == "tide"
    assert (record.answer, record.prompt, episode.note) == ({"tide": "high"}, None, "right tool\n2")


async def test_an_env_may_keep_its_own_history_under_that_name():
    async def play(self, episode):
        episode.messages = [{"role": "user", "content": "go"}]
        episode.messages.append((await episode.chat(episode.messages)).message)
        episode.messages.append("mine")

    async with stage(in_turn("a")) as on:
        record = await on.play(env_with(play=play, score=lambda self, episode: len(episode.messages)))
    assert record.episodes[0].reward == 3


async def test_failures_are_counted_by_cause_and_a_failed_setup_keeps_the_prompt():
    numbers = itertools.count()

    async def setup(self, episode):
        number = next(numbers)
        if number < 2:
            raise KeyError(number)
        if number == 2:
            raise KeyError("another line")
        int("no number")

    async with stage(in_turn("a")) as on:
        record = await on.play(env_with(setup=setup), size=4, task=Task("t", "Tide?", "x" * 30_000))
    first = setup.__code__.co_firstlineno
    groups = [group_of(on.summary)] * 2
    for line in (step_line(1, StepResult(), groups, 0).envs["a"], eval_line("a", 0, None, groups, 0)):
        assert [(each.count, each.place, each.example[:8]) for each in line.failures] == [
            (4, f"{__file__}:{first + 3}", "KeyError"),
            (2, f"{__file__}:{first + 5}", "KeyError"),
            (2, f"{__file__}:{first + 6}", "ValueErr"),
        ]
    assert record.prompt == [{"role": "user", "content": "Tide?"}]
    assert record.answer.endswith("x... (10000 more characters)")


async def test_a_step_has_each_envs_figures():
    numbers = itertools.count()

    async def score(self, episode):
        number = next(numbers)
        if number == 3:
            raise RuntimeError
        episode.metrics |= {"rare": 5, "odd": float("nan")} if number == 0 else {}
        return Score(number, {"format": number / 2})

    async with stage(in_turn(CALL, "High.")) as on:
        await on.play(env_with(tools=[tide], score=score), size=4)
    figures = step_line(1, StepResult(), [group_of(on.summary)], 0).envs["a"]
    assert (figures.reward, figures.episodes, figures.turns) == (1, 4, 2)
    assert figures.reply_tokens == len(said(CALL)) + len(said("High."))
    assert (figures.metrics, figures.stops) == ({"format": 0.5, "rare": 5}, {"done": 3, "error": 1})
    assert figures.tasks == {"unsolved": 0, "mixed": 1, "solved": 0}
