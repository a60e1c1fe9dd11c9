"""Rewards for turns and roles, from an env's hooks to the trainer's samples. The worker is scripted."""

import itertools

import openai
import pytest

from orchestrator.runner.samples import samples_of
from paceline import Score
from paceline._core.arrays import count, floats
from tests.support.stage import QUESTION, env_with, in_turn, stage


async def played(size=2, settings=None, **hooks):
    numbers = itertools.count()

    async def setup(self, episode):
        episode.state["n"] = next(numbers)

    async with stage(in_turn("a", "bb", "c")) as on:
        record = await on.play(env_with(setup=setup, **hooks), size, **settings or {})
        return record, on.summary


async def three_turns(episode):
    messages, replies = list(QUESTION), []
    for _ in range(3):
        replies.append(await episode.chat(messages))
        messages += [replies[-1].message, *QUESTION]
    return replies


def advantages(record):
    return [[turn.advantage for turn in episode.turns] for episode in record.episodes]


async def test_a_turn_is_judged_by_its_discounted_return():
    async def play(self, episode):
        first, *_ = await three_turns(episode)
        if episode.state["n"]:
            episode.reward_turn(1.0, first)
            episode.reward_turn(1.5, 1)
            episode.reward_turn(0.5, -2)

    async def score(self, episode):
        return 4.0 * episode.state["n"]

    record, summary = await played(settings={"discount": 0.5}, play=play, score=score)
    # The returns are 0, 0, 0 and 3, 4, 4.
    assert record.episodes[0].advantage == pytest.approx(-11 / 6)
    assert advantages(record) == [[None] * 3, pytest.approx([7 / 6, 13 / 6, 13 / 6])]
    assert summary.rewards == [0, 7] and [turn.reward for turn in record.episodes[1].turns] == [1, 2, None]
    sample, turns = samples_of(record)[1], record.episodes[1].turns
    expected = [turn.advantage for turn in reversed(turns) for _ in range(count(turn.token_ids))]
    assert floats(sample.loss_arrays["advantages"]).tolist() == pytest.approx(expected)


async def test_episodes_whose_turns_earn_the_same_have_no_signal():
    async def play(self, episode):
        await three_turns(episode)
        episode.reward_turn(1.0, 0)

    assert (await played(play=play))[1].drop_reason == "no_signal"


async def test_each_role_has_its_own_reward_and_baseline():
    async def play(self, episode):
        await episode.chat(QUESTION, role="proposer")
        if episode.state["n"]:  # a solver that never played is in no baseline
            await episode.chat([{"role": "user", "content": "solve"}], role="solver")

    async def score(self, episode):
        n = episode.state["n"]
        return Score(0.0, roles={"proposer": 10.0 - n, "solver": 4.0 * n})

    async def score_group(self, episodes):
        return None

    record, summary = await played(3, play=play, score=score, score_group=score_group)
    assert [record.episodes[0].advantage, *advantages(record)[1:]] == [1, [0, -2], [-1, 2]]
    assert {role: each.mean for role, each in summary.roles.items()} == {"proposer": 9, "solver": 4}
    per_token = [set(floats(each.loss_arrays["advantages"])) for each in samples_of(record)[1:]]
    assert summary.drop_reason is None and per_token == [{-2}, {0}, {2}, {-1}]


async def test_an_agent_names_its_role_by_its_session():
    async def play(self, episode):
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            for role in ("white", "black"):
                asked = [{"role": "user", "content": role}]
                await client.chat.completions.create(
                    model="m", messages=asked, extra_body={"session_id": role}
                )

    async def score(self, episode):
        return Score(0.0, roles={"white": episode.state["n"], "black": -episode.state["n"]})

    assert advantages((await played(play=play, score=score))[0]) == [[-0.5, 0.5], [0.5, -0.5]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda episode: Score(0, roles={"slover": 1}), "no reward for 'solver', only for ['slover']"),
        (lambda episode: Score(0, roles={"solver": float("nan")}), "must be a finite number"),
        (lambda episode: episode.reward_turn(1, 1), "1 is none of the 1 turns"),
        (lambda episode: episode.reward_turn("high"), "must be a finite number"),
    ],
)
async def test_a_mistake_fails_the_episode_and_names_its_line(mistake, message):
    async def play(self, episode):
        await episode.chat(QUESTION, role="solver")

    record, summary = await played(play=play, score=lambda self, episode: mistake(episode))
    assert summary.drop_reason == "errors" and message in record.episodes[0].error
    assert [(each.count, bool(each.place)) for each in summary.failures] == [(2, True)]


async def test_score_group_cannot_drop_the_roles_rewards_unnoticed():
    def score(self, episode):
        return Score(0.0, roles={"solver": 1.0})

    record, _ = await played(score=score, score_group=lambda self, episodes: [1.0, 2.0])
    assert all("must give a Score with them too" in episode.error for episode in record.episodes)
