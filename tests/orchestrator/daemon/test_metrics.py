import asyncio
import contextlib
import math
import socket
import threading
import time
import urllib.request

import aiohttp
import msgspec
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.daemon.metrics import disk
from orchestrator.daemon.metrics.exporter import MetricsExporter
from orchestrator.daemon.metrics.targets import target_groups
from orchestrator.daemon.schedule.planner import Plan
from orchestrator.results.ledger import journal
from orchestrator.results.ledger.aggregate import eval_line, step_line
from orchestrator.results.ledger.group import Group
from orchestrator.runner.metrics import group_metrics, report_vitals
from orchestrator.runner.stages.summary import summarize_group
from paceline._core.config.schema import Config, TrainerConfig
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, GroupRecord, GroupSummary, Timing, Turn
from paceline._core.reply import Reply
from paceline._core.runfolder.faults import record_fault
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import Registration
from paceline._core.runfolder.versions import StepResult
from tests.support.workers import eventually, serving
from trainer.metrics import TrainerMetrics

RELEASED = """
    step workers_serving runners_ready stalled groups_playing eval_score eval_version step_reward step_loss
    step_grad_norm step_mismatch step_entropy step_clipped_share step_tokens_per_s step_mfu step_memory_gib
    step_rerouted_share
    step_staleness_max step_train_seconds update_pause_seconds_sum update_delay_seconds_count
    groups_lost_total groups_total episodes_total episode_errors_total sampled_tokens_total
    malformed_tool_calls_total restarts_total
"""


def parsed(text):
    """By the name without its prefix, and then the labels' values in the order of their names."""
    return {
        (
            each.name.removeprefix("paceline_"),
            *(value for _, value in sorted(each.labels.items())),
        ): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }


@pytest.fixture
def config(tmp_path):
    envs = {"envs": {"a": {"env": "a"}}}
    tables = {"run": {"dir": str(tmp_path)}, "model": {"name": "m"}, "train": envs, "eval": envs}
    return msgspec.convert(tables, Config)


@contextlib.asynccontextmanager
async def watched(config):
    metrics, app = MetricsExporter(config, RunFolder(config.run.dir), dict), web.Application()
    metrics.add_routes(app)
    async with serving(app) as url, aiohttp.ClientSession() as http:

        async def scrape(**params):
            async with http.get(f"{url}/metrics", params=params) as reply:
                return parsed(await reply.text())

        yield metrics, scrape


def some_lines():
    summary = GroupSummary(rewards=[0.0, 1.0])
    group = Group(id=1, split="train", env="a", draw=0, task_index=0, size=2, version=0, summary=summary)
    group.drop("no_signal")
    return [step_line(7, StepResult(loss=0.25), [group], 1.0)], [eval_line("a", 5, None, [group], 2.0)]


async def test_groups_are_counted_exactly_and_add_no_series(config):
    turn = Turn(temperature=1, reply=Reply(malformed=2), token_ids=bytes(12), model_s=0.25, env_s=9000)
    record = GroupRecord(
        episodes=[
            EpisodeRecord(
                reward=1, stop="length", turns=[turn], timing=Timing(total_s=3), metrics={"own": 1}
            ),
            EpisodeRecord(error="down", stop="error", timing=Timing(total_s=1, overhead_s=-1e-9)),
        ]
    )
    async with watched(config) as (metrics, scrape):
        before = await scrape()
        for _ in range(3):
            metrics.episodes.count(
                "train", "a", summarize_group(record, "train", config), group_metrics(record)
            )
        after = await scrape()
    assert after.keys() == before.keys() and math.isnan(before["step_reward",])
    expected = {
        ("episodes_total", "a", "train"): 6,
        ("episodes_total", "a", "eval"): 0,
        ("episode_errors_total", "a", "train"): 3,
        ("truncated_episodes_total", "a", "train"): 3,
        ("malformed_tool_calls_total", "a", "train"): 6,
        ("sampled_tokens_total", "a", "train"): 9,
        ("episode_stops_total", "a", "train", "length"): 3,
        ("episode_seconds_sum", "a", "train"): 12,
        ("episode_seconds_bucket", "a", "1.0", "train"): 3,
        ("episode_seconds_bucket", "a", "5.0", "train"): 6,
        ("episode_part_seconds_sum", "a", "overhead", "train"): 0,
        ("turn_part_seconds_bucket", "a", "0.1", "model", "train"): 0,
        ("turn_part_seconds_bucket", "a", "0.25", "model", "train"): 3,
        ("turn_part_seconds_bucket", "a", "2500.0", "env", "train"): 0,
        ("turn_part_seconds_count", "a", "env", "train"): 3,
    }
    assert {key: after[key] for key in expected} == expected


async def test_released_names_stay_and_gauges_outlast_a_restart(config):
    folder, (steps, evals) = RunFolder(config.run.dir), some_lines()
    async with watched(config) as (metrics, scrape):
        metrics.count_plan(Plan(steps=steps, evals=evals, version=7, sealed_steps=9))
        conventional, live = await scrape(names="conventional"), await scrape()
    assert conventional.keys() ^ live.keys() == {("step_tokens_per_s",), ("step_tokens_per_second",)}
    assert set(RELEASED.split()) <= {name for name, *_ in live}
    journal.append(folder.metrics, steps)
    journal.append(folder.evals, evals)
    record_fault(folder, "orchestrator", "it was killed")
    async with watched(config) as (metrics, scrape):
        await metrics.restore(7)
        again = await scrape()
    for key, value in {
        ("step",): 7,
        ("step_loss",): 0.25,
        ("env_reward", "a"): 0.5,
        ("eval_version", "a"): 5,
    }.items():
        assert live[key] == again[key] == value
    assert (live["groups_total", "no_signal"], again["groups_total", "no_signal"]) == (1, 0)
    assert (live["steps_queued",], again["restarts_total", "orchestrator"]) == (2, 1)


async def test_an_envs_own_metrics_are_shown_and_cannot_add_series_without_end(config):
    def plan(step):
        own = {"a part": step, "b" * 101: 1} | {f"task {step}.{n}": 1 for n in range(50)}
        episodes = [EpisodeRecord(reward=n, metrics=dict(own), role_rewards={"pro": n}) for n in (0, 1)]
        summary = summarize_group(GroupRecord(episodes=episodes), "eval", config)
        group = Group(id=1, split="train", env="a", draw=0, task_index=0, size=2, version=0, summary=summary)
        result = StepResult(teacher_kl=0.5, held_out_loss={"a": 2.0} if step == 1 else {})
        return Plan(
            steps=[step_line(step, result, [group], 1)], evals=[eval_line("a", step, None, [group], 1)]
        )

    async with watched(config) as (metrics, scrape):
        metrics.count_plan(plan(1))
        first = await scrape()
        metrics.count_plan(plan(2))
        second = await scrape()
    assert first.keys() == second.keys() and sum(key[0] == "env_metric" for key in second) == 2 * 32
    expected = {
        ("env_metric", "a", "a part", "train"): 2,
        ("env_metric", "a", "a part", "eval"): 2,
        ("env_names_left_out", "a", "train"): 51,
        ("env_role_reward", "a", "pro", "train"): 0.5,
        ("env_tasks", "a", "mixed"): 1,
        ("held_out_loss", "a"): 2,
        ("step_teacher_kl",): 0.5,
    }
    assert {key: second[key] for key in expected} == expected
    assert math.isnan(second["env_metric", "a", "task 1.0", "train"])


async def test_a_disk_that_hangs_or_fails_leaves_the_last_answers(config, monkeypatch):
    mended, readers = threading.Event(), []

    def hang(folder):
        readers.append(threading.current_thread())
        mended.wait(60)
        raise OSError("stale file handle")

    async with watched(config) as (metrics, scrape):
        size = (await scrape())["disk_size_bytes",]
        monkeypatch.setattr(disk, "recorded_faults", hang)
        monkeypatch.setattr(disk, "_PATIENCE_S", 0.02)
        metrics.stalled.set(1)
        scrapes = [await scrape(), await scrape()]
        await eventually(lambda: readers)
        assert len(readers) == 1 and threading.current_thread() not in readers
        mended.set()
        scrapes.append(await scrape())
    assert [(each["stalled",], each["disk_size_bytes",]) for each in scrapes] == [(1, size)] * 3


async def test_a_blocked_loop_shows_as_lag_for_the_orchestrator_and_for_a_runner(config):
    reports = []
    async with watched(config) as (metrics, scrape):
        reporting = asyncio.create_task(report_vitals(0, reports.append))
        await asyncio.sleep(0.01)
        time.sleep(0.3)
        await eventually(lambda: reports)
        sleepers = [asyncio.create_task(asyncio.sleep(60)) for _ in range(100)]
        metrics.runners.count(reports[0])
        seen = await scrape()
        for task in (reporting, *sleepers):
            task.cancel()
    assert seen["event_loop_lag_seconds_sum",] >= seen["event_loop_lag_max_seconds",] > 0.2
    assert seen["runner_event_loop_lag_seconds_sum", "0"] > 0.2
    assert 100 < seen["asyncio_tasks",] < 120


def test_targets_have_each_live_process_once_and_no_password():
    def entry(role, url, index=None):
        return Registration(role=role, host="far", pid=1, started_at=0, url=url, index=index)

    processes = [
        entry("trainer", "http://killed:1", 0),
        entry("trainer", "http://first:2", 0),
        entry("trainer", None, 0),
        entry("trainer", "http://[::1]:3", 1),
        entry("runner", None),
        entry("sender", "http://first:4"),
    ]
    groups = target_groups("demo", "asked:5", processes, ["https://me:secret@proxy/pool"])
    assert [(each["labels"]["component"], *each["targets"]) for each in groups] == [
        ("orchestrator", "asked:5"),
        ("trainer", "first:2"),
        ("trainer", "[::1]:3"),
        ("sender", "first:4"),
        ("worker", "proxy"),
    ]
    assert groups[-1]["labels"] == {
        "run": "demo",
        "component": "worker",
        "__scheme__": "https",
        "__metrics_path__": "/pool/metrics",
        "__param_names": "conventional",
    }


def test_the_trainers_phases_count_while_they_last_and_never_twice():
    started, metrics = time.monotonic(), TrainerMetrics(TrainerConfig())
    metrics.begin(step=3, replay_until=6)
    metrics.count_step(4, StepResult(sample_tokens=10))
    with metrics.during("publish"), metrics.during("checkpoint"):
        time.sleep(0.1)
        with urllib.request.urlopen(f"{metrics.url}/metrics") as reply:
            seen = parsed(reply.read().decode())
    phases = {key[1]: value for key, value in seen.items() if key[0] == "trainer_phase_seconds_total"}
    assert phases["checkpoint"] >= 0.1 and sum(phases.values()) <= time.monotonic() - started
    assert (seen["trainer_steps_to_replay",], seen["trainer_sample_tokens_total",]) == (2, 10)


def test_one_rank_per_node_serves_and_a_taken_port_names_its_key(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("GROUP_RANK", "2")
        monkeypatch.setenv("LOCAL_RANK", "1")
        with pytest.raises(
            FatalError, match=r"trainer\.metrics_port"
        ):  # a sole rank serves, whatever these say
            TrainerMetrics(TrainerConfig(metrics_port=port))
        for nodes, node in ((1, 0), (3, 2)):
            second = TrainerMetrics(TrainerConfig(metrics_port=port, ranks=6, nodes=nodes))
            assert (second.url, second.node) == (None, node)
