"""The keys of recipes and of eval probes, as commands check them."""

import json

import pytest

from orchestrator.cli.config_checks import checked_config
from orchestrator.runner.envs import live_envs
from paceline._core.config.tree import ConfigError
from tests.support.models import save_tiny_model
from tests.support.runs import paceline

BASE = """
model.name = "org/model"
train.envs.a = { env = "lookup", args = { train_tasks = 20 } }
eval.envs.b.copy = "train.envs.a"
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "base.toml").write_text(BASE)
    return lambda *sets, **options: checked_config(
        [str(tmp_path / "base.toml")], sets, fetch_model=False, **options
    )


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["train.group_size=1"], "train.group_size: must be at least 2, since a has no teacher"),
        (["train.envs.a.teacher={}"], "teacher: needs either model"),
        (["train.envs.a.teacher.url=http://127.0.0.1:1/v1"], "without /v1"),
        (["train.envs.a.teacher={url='http://127.0.0.1:1', api_key_env='UNSET_KEY'}"], "is not set"),
        (["train.envs.a.objective=sft", "train.envs.a.teacher.model=org/t"], "samples none"),
        (["train.envs.a.curriculum=easy"], 'must be "middling" or'),
        (["train.envs.a.curriculum=gone.py:f"], "train.envs.a.curriculum: .*gone.py"),
        (["train.envs.a.curriculum=middling", "run.epochs=1"], "cannot go with run.epochs"),
        (["train.envs.a.weight_schedule=[[5, 1], [5, 2]]"], "with rising steps"),
        (["train.envs.a.weight_schedule=[[1, 1], [9, 0]]"], "all have the weight 0 at step 9"),
    ],
)
def test_a_mistake_is_refused_with_its_key(config, sets, message):
    with pytest.raises(ConfigError, match=message):
        config(*sets)


def test_an_eval_copies_neither_the_objective_nor_the_teacher(config):
    assert config("train.envs.a.teacher.model=org/t", "train.group_size=1").eval == config().eval
    sft = config("train.envs.a.objective=sft")
    assert sft.eval == config().eval and sft.needs_workers
    assert not config(
        "train.envs.a.objective=sft", "eval.envs.b.enabled=false", "inference.workers=0"
    ).needs_workers


def test_epochs_give_the_last_step_to_every_role_that_needs_it(config):
    assert config("run.epochs=50.5").run.steps == 127
    assert config("run.epochs=2", load_envs=False, starts=["trainer"]).run.steps == 5
    assert config("run.epochs=2", "run.steps=3").run.steps == 3


def test_a_teacher_with_another_vocabulary_is_refused(config, tiny_model, tmp_path):
    same, smaller = (
        save_tiny_model(tmp_path / "same", seed=1),
        save_tiny_model(tmp_path / "small", vocab_size=319),
    )
    sets = f"model.name={tiny_model}", f"train.envs.a.teacher.model={same}"
    assert config(*sets).train.teacher_models == [str(same)]
    with pytest.raises(ConfigError, match="another vocabulary: 319 ids"):
        config(sets[0], f"train.envs.a.teacher.model={smaller}")
    described = json.loads((same / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (same / "tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(
        ConfigError, match=r"teacher.model: has another vocabulary.*2 tokens differ, such as 'a'"
    ):
        config(*sets)


async def test_an_eval_may_take_a_few_of_the_training_tasks(config):
    async with live_envs(config("eval.envs.b.split=train", "eval.envs.b.limit=3")) as envs:
        probe = envs["eval", "b"]
        assert [task.id for task in probe.tasks] == ["train-0", "train-1", "train-2"]
        assert not probe.fingerprint.warnings


def test_check_catches_a_tasks_that_raises_and_leaves_alone_what_needs_a_run(config, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from paceline import Env\n"
        "class Raises(Env):\n"
        "    def tasks(self, split):\n"
        "        return {}[split]\n"
        "class Started(Raises):\n"
        "    def start(self): ...\n"
        "class Counts(Env):\n"
        "    def tasks(self, split):\n"
        "        return [self.model.count_tokens('x')]\n"
    )
    sets = [
        f"--set=eval.envs.{name}.env={tmp_path}/mine.py:{name}" for name in ("Raises", "Started", "Counts")
    ]
    (problem,) = paceline("check", tmp_path / "base.toml", *sets, code=2).stderr.splitlines()
    assert (
        "eval.envs.Raises.env: cannot give its tasks:" in problem and "mine.py, line 4: KeyError" in problem
    )
