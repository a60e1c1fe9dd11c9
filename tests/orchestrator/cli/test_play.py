"""`paceline play`, as a user runs it."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import tomli_w
from aiohttp import web

from orchestrator.cli.playing.choices import Request, load_choices
from orchestrator.cli.playing.replies import Replies
from orchestrator.cli.targets import sort_targets
from orchestrator.cli.weights_of import weights_of
from orchestrator.supervisor.forking.launcher import SERVER_VARIABLE
from paceline._core.config.loading import load_config
from paceline._core.config.resolved import to_toml
from paceline._core.config.schema import EndpointConfig
from paceline._core.config.tree import ConfigError
from tests.renderer import stand_ins
from tests.renderer.templates import HERMES
from tests.support.fork_server import shared_server
from tests.support.runs import PACELINE, Run, is_alive, paceline
from tests.support.scripted_folders import ScriptedRun
from tests.support.workers import serving

ENVS = Path(__file__).with_name("play_envs.py")


def call(port):
    return f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "{port}"}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tokenizer, and no weights."""
    folder = shutil.copytree(stand_ins.folder(HERMES), tmp_path_factory.mktemp("play") / "model")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def config(tmp_path, model):
    def config(env="Tides", evals=None, **table):
        tables = {
            "model": {"name": str(model)},
            "train": {"envs": {"tides": {"env": f"{ENVS}:{env}"} | table}},
            "eval": {"envs": evals or {}},
        }
        (tmp_path / "config.toml").write_text(tomli_w.dumps(tables))
        return str(tmp_path / "config.toml")

    return config


@pytest.fixture
def play(tmp_path):
    def play(config, replies, *arguments, **options):
        (tmp_path / "replies.json").write_text(json.dumps(replies))
        return paceline("play", config, "--replies=replies.json", *arguments, cwd=tmp_path, **options)

    return play


def test_an_episode_is_printed_whole_and_cannot_act_on_the_terminal(tmp_path, config, play):
    replies = [f"<think>Look.</think>{call('Oban')}", "At 12:40.\x1b[2J\r\nreward: 9", "spare"]
    out = play(config(sampling={"max_tokens": 30}), replies, "--task=eval-Wick").stdout
    assert re.sub(r"\d+ tokens|time: .*", "*", out).split("\n\n") == [
        "Task eval-Wick of train.envs.tides (eval split), with the replies in replies.json.",
        "tools: tide",
        "user:\n    High tide in Wick?",
        'assistant (turn 1, *):\n  reasoning:\n    Look.\n  tool call: tide({"port": "Oban"})',
        "tool result:\n    12:40",
        "assistant (turn 2, *):\n    At 12:40.\\x1b[2J\\r\n    reward: 9",
        "reward: 0.75\n  right: 1\nstop: done\nnote:\n    split eval, torch False\n"
        "expected answer:\n    12:40\n*\n"
        "Note: reply 1 has *; a run would cut it at 30.\n"
        "Note: 1 of the 3 replies in replies.json went unused.\n",
    ]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["config.toml", "replies.json"]


def test_a_failure_shows_the_envs_own_frames_and_no_others(config, play):
    ended = play(config(), [call("Leith")], code=1)
    assert re.findall(r'File "(.*)", line \d+, in (\w+)', ended.stdout) == [(str(ENVS), "tide")]
    assert f"failed at {ENVS}:" in ended.stdout and "expected answer" in ended.stdout
    assert ended.stderr == "error: the episode failed: KeyError: 'Leith'\n"


def test_an_env_that_cannot_start_shows_its_own_frames(config, play):
    error = play(config("NoTasks"), [], code=1).stderr
    assert re.findall(r", in (\w+)", error) == ["tasks"] and "questions.jsonl" in error


def test_running_out_of_replies_is_an_error_after_the_tools_result(config, play):
    ended = play(config(), [call("Oban")], code=1)
    assert "tool result:\n    12:40" in ended.stdout and "Traceback" not in ended.stdout
    assert "ran out of replies: replies.json has 1" in ended.stderr


@pytest.mark.parametrize("env", ["Tides", "OneLook"])
def test_a_tools_result_is_printed_once_though_the_model_never_gets_it(config, play, env):
    assert play(config(env, max_turns=1), [call("Oban")]).stdout.count("tool result:\n    12:40\n") == 1


def test_a_runs_step_is_prompted_as_in_that_run(tmp_path, tiny_model, config):
    folder = ScriptedRun(tmp_path / "run", str(tiny_model)).close()
    trained = load_config([config()], [f"model.name={tiny_model}", "renderer.template_args.mood=calm"])
    folder.resolved_config.write_text(to_toml(trained))
    with weights_of(sort_targets([], f"{folder.path}@0")) as (model, defaults):
        parsed, _ = load_choices([config()], model, Request(None, None, None, None, True), defaults)
        assert Path(parsed.whole.model.name, "model.safetensors").exists()
    assert parsed.whole.renderer.template_args == {"mood": "calm"}


def test_roles_and_turns_show_their_rewards(config, play):
    out = play(config("Debate"), ["Yes.", "No."]).stdout
    assert "(a new chat)" in out and "role con):\n    No." in out
    assert "reward: 0.625\n  role pro: 1\n  role con: 0.125\n  turn 2: 0.125\n" in out


def test_the_gateway_and_the_judge_take_replies_and_no_process_is_left(config, play):
    verdict = {"scores": [{"trajectory_id": "1", "explanation": "Brisk.", "score": 0.25}]}
    out = play(config("Agent", judge={}), ["At 12:40.", json.dumps(verdict)]).stdout
    assert "user:\n    Over HTTP?" in out and "judge:\n    Brisk." in out
    assert "reward: 0.25\n  right: 1\n  independent_reward: 0.75" in out
    pid = int(re.search(r"pid=(\d+)", out)[1])
    assert not (psutil.pid_exists(pid) and is_alive(psutil.Process(pid)))


def test_time_at_a_breakpoint_runs_out_no_deadline(config, play):
    wait = "import time; time.sleep(1.5)"
    typed = f"p episode.task.id\n{wait}\nc\n{wait}\nc\n"
    out = play(config("Stepped", setup_timeout_s=1, score_timeout_s=1), ["-"], input=typed).stdout
    assert "(Pdb) 'train-Oban'" in out and "reward: 1\n" in out


def test_without_a_breakpoint_deadlines_hold(config, play):
    assert "setup took longer" in play(config("Slow", setup_timeout_s=0.1), [], code=1).stderr


def test_an_unknown_task_gets_near_ones(config, play):
    error = play(config(), [], "--task=train-Obam", code=2).stderr
    assert "no task train-Obam in train.envs.tides" in error and "did you mean train-Oban" in error


def test_a_demonstration_marks_the_tokens_that_take_the_loss(config):
    out = paceline("play", config(objective="sft")).stdout
    taught = len(stand_ins.encode(HERMES, f"12:40{HERMES.eos_token}"))
    assert [line for line in out.splitlines() if line.startswith("+")] == [f"+ | 12:40{HERMES.eos_token}"]
    assert f"the {taught} marked with +" in out and "  | High tide in Oban?" in out


async def test_an_endpoint_plays_a_training_env_without_any_model(config):
    async def scripted_endpoint(request):
        message = {"role": "assistant", "content": f"12:40, says {(await request.json())['model']}"}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", scripted_endpoint)
    async with serving(app) as url:
        ended = await asyncio.to_thread(paceline, "play", config(), f"--url={url}/v1", "--set=model.name=big")
    assert "    12:40, says big" in ended.stdout and "reward: 0.75" in ended.stdout


def test_which_envs_are_meant(config):
    outside = {"url": "http://127.0.0.1:1/v1", "model": "big", "api_key_env": "KEY"}
    file = config(evals={"held": {"copy": "train.envs.tides", "endpoint": outside}})

    def choices(env=None, split=None, task=None, endpoint=None, ignores_endpoints=False):
        return load_choices([file], [], Request(env, split, task, endpoint, ignores_endpoints))[1]

    assert [*map(str, choices())] == ["train.envs.tides"]
    assert [*map(str, choices(task="t"))] == ["train.envs.tides", "eval.envs.held"]
    assert [*map(str, choices("held", "train"))] == ["eval.envs.held (train split)"]
    assert choices(split="eval")[0].endpoint == EndpointConfig(**outside)
    assert choices("held", ignores_endpoints=True)[0].endpoint is None
    other = choices("held", endpoint=EndpointConfig(url="http://127.0.0.1:2/v1"))[0].endpoint
    assert other == EndpointConfig(url="http://127.0.0.1:2/v1", model="big")  # not with the env's key
    with pytest.raises(ConfigError, match="did you mean held"):
        choices("hled")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_replies_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "replies").write_text('[\r\n"é"]', encoding=encoding)
    ids = Replies(tmp_path / "replies").next_ids(stand_ins.load(HERMES), None)
    assert ids == stand_ins.encode(HERMES, f"é{HERMES.eos_token}")


@pytest.mark.parametrize("content", [b"", b'"one"', b'[{"content": "a"}]', b'["\xe9"]', b"[" * 100_000])
def test_a_bad_replies_file_is_named(tmp_path, content):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ConfigError, match=r"bad\.json: (expected a JSON list|this is not UTF-8)"):
        Replies(tmp_path / "bad.json")


@pytest.mark.slow
def test_a_kept_step_replies_as_it_did_in_its_eval_and_nothing_is_left(tmp_path, tiny_model):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | shared_server.variable() | {"TMPDIR": str(scratch)}
    with Run(
        tmp_path / "home", tiny_model, "run.steps=2", "eval.envs.held_out.sampling.temperature=0"
    ) as run:
        run.finish()
        before = sorted(run.home.iterdir())
        rewards = {
            group["step"]: group["episodes"][0]["reward"]
            for group in run.groups()
            if group["task_id"] == "eval1"
        }
        assert rewards[0] != rewards[2]
        for step, on in ((0, []), (2, [f"--on={run.folder.path}@2"])):
            out = paceline("play", *run.arguments, "--task=eval1", *on, env=environment).stdout
            assert f"reward: {rewards[step]:g}\n" in out
        assert sorted(run.home.iterdir()) == before and not list(scratch.glob("paceline-*"))


@pytest.mark.slow
def test_a_signal_ends_the_worker_and_removes_its_folder(tmp_path, tiny_model, config):
    arguments = [*PACELINE, "play", config("Slow"), f"--set=model.name={tiny_model}"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert any(line.startswith("Task ") for line in process.stdout)
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait() == 130
    assert len(family) > 1 and not any(map(is_alive, family)) and not list(tmp_path.glob("paceline-*"))


@pytest.mark.slow
def test_a_worker_that_dies_ends_the_command(tiny_model, config):
    arguments = [*PACELINE, "play", config("Slow"), f"--set=model.name={tiny_model}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=os.environ | {SERVER_VARIABLE: "off"}, **pipes) as process:
        assert any(line.startswith("Task ") for line in process.stdout)
        children = psutil.Process(process.pid).children()
        (worker,) = [each for each in children if "inference.engine" in each.cmdline()]
        worker.kill()
        _, error = process.communicate()
    assert process.returncode == 1 and error.startswith("error: the worker has failed")
