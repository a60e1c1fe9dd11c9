"""Which steps stay, what names them, and what a branch takes along. The weights here are stand-in files."""

import errno
import os
from contextlib import closing

import msgspec
import pytest

from orchestrator.cli.targets import Targets, sort_targets
from orchestrator.cli.training import prepare_training
from orchestrator.daemon.pruning import Pruner
from orchestrator.results.evals.reuse import notices_file
from orchestrator.results.kept import best_step, read_reference, require_step, steps_on_disk, versions_on_disk
from orchestrator.results.ledger import journal
from orchestrator.results.ledger.aggregate import eval_line
from orchestrator.results.ledger.ledger import Ledger
from orchestrator.results.resuming.branching import make_branch
from paceline._core.config.best import Criterion, read_criterion
from paceline._core.config.resolved import to_toml
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.runfolder import kept_steps
from paceline._core.runfolder.files import numbered_folders
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import parent_of
from tests.support.scripted_folders import ScriptedRun, scored


def config_of(folder, best="test", model="m"):
    tables = {"run": {"dir": str(folder)}, "model": {"name": model}, "trainer": {"keep": {"best": best}}}
    envs = {"envs": {"test": {"env": "lookup"}}}
    return msgspec.convert(tables | {"train": envs, "eval": envs}, Config)


@pytest.fixture
def run(tmp_path):
    with closing(ScriptedRun(tmp_path / "my@run", "m")) as scripted:
        scripted.folder.resolved_config.write_text(to_toml(config_of(scripted.folder.path)))
        yield scripted


def save(folder, step, *reasons):
    for reason in reasons:
        kept_steps.mark(folder, step, reason, "test" if reason == "best" else "")
    for top in (folder.version(step), folder.checkpoint(step)):
        top.mkdir(parents=True)
        (top / "data").write_text(str(step))


def score(run, step, value, env="test", **parts):
    line = eval_line(env, step, None, [run.play(scored(value), env, "eval")], 1.0)
    journal.append(run.folder.evals, [msgspec.structs.replace(line, metrics=parts)])


def prune(folder, newest, leases=(), best="test"):
    """Each time with a new pruner, as after a kill."""
    Pruner(config_of(folder.path, best), folder).prune(newest, leases, (), ())
    assert versions_on_disk(folder)[1:] == numbered_folders(folder.checkpoints)
    return steps_on_disk(folder)[1:]


def test_candidates_stay_until_their_eval_and_then_only_the_best(run):
    folder = run.folder
    for step, *reasons in ((1, "best"), (2, "best", "every"), (3, "best"), (4, "best"), (5, "best")):
        save(folder, step, *reasons)
    score(run, 0, 0.5)
    score(run, 1, 0.5)
    assert prune(folder, 4, leases=[2, 3, 4]) == [2, 3, 4, 5]
    assert best_step(folder) == 0
    score(run, 2, 0.6)
    score(run, 3, 0.9)
    assert prune(folder, 4, leases=[4]) == [2, 3, 4, 5]
    score(run, 4, 0.9)
    score(run, 5, 0.1)
    assert prune(folder, 5) == [2, 3, 5]
    assert kept_steps.marked_steps(folder) == {2: ["every"], 3: ["best"]}
    assert read_reference(f"{folder.path}@best")[1] == 3


@pytest.mark.parametrize("best", [None, "test:brevity"])
def test_a_change_of_the_config_frees_no_kept_step(run, best):
    save(run.folder, 1, "best")
    save(run.folder, 2)
    score(run, 1, 0.1, brevity=0.0)
    score(run, 2, 0.9, brevity=1.0)
    assert prune(run.folder, 2, best=best) == [1, 2]


def test_a_part_decides_and_a_misspelt_one_still_keeps_a_step(run):
    folder = run.folder
    for step, (reward, brevity) in enumerate([(0.9, 0.1), (0.1, 0.9), (0.0, 0.0)], 1):
        save(folder, step)
        score(run, step, reward, brevity=brevity)
    folder.resolved_config.write_text(to_toml(config_of(folder.path, "test.brevity")))
    assert best_step(folder) == 2
    folder.resolved_config.write_text(to_toml(misspelt := config_of(folder.path, "test:brevety")))
    with pytest.raises(ConfigError, match="did you mean brevity"):
        best_step(folder)
    Pruner(misspelt, folder).prune(3, (), (), ())
    assert versions_on_disk(folder) == [0, 1, 3]
    assert "reports no brevety" in notices_file(folder).read_text()


def test_without_keep_only_the_newest_version_stays_and_checkpoints_still_name_their_steps(run):
    for step in (1, 2, 3):
        save(run.folder, step)
    Pruner(config_of(run.folder.path, best=None), run.folder).prune(3, (), (), ())
    assert (versions_on_disk(run.folder), steps_on_disk(run.folder)) == ([0, 3], [0, 1, 2, 3])


def test_an_envs_name_may_hold_the_separators():
    envs = ["a", "a.b"]
    assert read_criterion("a.b", envs) == Criterion("a.b")
    assert read_criterion("a.b:c.d", envs) == Criterion("a.b", "c.d")
    assert read_criterion("a:b", envs) == Criterion("a", "b")
    assert read_criterion("a:", envs) is read_criterion("ab", envs) is None


def test_references(run):
    folder = run.folder
    save(folder, 4)
    assert [read_reference(f"{folder.path}{end}")[1] for end in ("", "/", "@2", "/@0", "@04/")] == [
        4,
        4,
        2,
        0,
        4,
    ]
    for end, message in (("@-1", "expected RUN_DIR@N"), ("@", "expected RUN_DIR@N"), ("@best", "no eval")):
        with pytest.raises(ConfigError, match=message):
            read_reference(f"{folder.path}{end}")
    for step, message in ((2, "no longer has"), (5, "has not reached")):
        with pytest.raises(ConfigError, match=rf"{message}.* It has these steps: 0, 4\."):
            require_step(folder, step)
    folder.resolved_config.unlink()
    score(run, 4, 1.0)
    assert best_step(folder) == 4
    score(run, 4, 1.0, env="other")
    with pytest.raises(ConfigError, match="does not say which"):
        best_step(folder)


def test_arguments_are_sorted_by_what_they_are(run, tiny_model):
    step, model = f"{run.folder.path}@3", str(tiny_model)
    assert (
        sort_targets(["a.toml", step]) == sort_targets(["a.toml"], on=step) == Targets(["a.toml"], run=step)
    )
    assert sort_targets([model, "a.toml"]) == Targets(["a.toml"], model=model)
    with pytest.raises(ConfigError, match="name only one"):
        sort_targets([model], on=step)
    with pytest.raises(ConfigError, match="is a model's folder"):
        prepare_training([model], [], None)
    with pytest.raises(ConfigError, match="neither a run nor a model"):
        prepare_training([str(run.folder.path.parent)], [], None)


@pytest.fixture
def parent(run):
    """Draws 0 and 2 are trained in step 1, and overtake draw 1. Draws 1 and 3 are trained in step 2."""
    groups = [run.ledger.admit("train", "test", draw, 10 + draw, 2, 0) for draw in range(4)]
    for step, draws in ((1, [0, 2]), (2, [1, 3])):
        for draw in draws:
            run.play(scored(0.0, 1.0), group=groups[draw])
        run.step()
        save(run.folder, step)
    return run.close()


def refuse_links(source, target):
    raise OSError(errno.EXDEV, "as on another file system")


@pytest.mark.parametrize("has_links", [True, False])
def test_a_branch_plays_again_the_groups_that_were_overtaken(parent, tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", refuse_links)
    branch = RunFolder(tmp_path / "branch")
    make_branch(parent, 1, config_of(branch.path))
    with closing(Ledger.open_for_reading(branch.ledger)) as ledger:
        assert [(group.draw, group.task_index, group.version) for group in ledger.open_groups("train")] == [
            (1, 11, 1)
        ]
        assert (ledger.trained_steps(), ledger.sealed_steps(), ledger.draws("train")) == (1, 1, {"test": 3})
    for top in (branch.version(1), branch.checkpoint(1)):
        assert ((top / "data").read_text(), (top / "data").stat().st_nlink) == ("1", 1 + has_links)
    assert sorted(path.stem for path in branch.groups.rglob("*.msgpack")) == ["1", "3"]


def test_a_half_made_branch_is_made_again_and_a_users_files_are_left_alone(parent, tmp_path):
    branch, config = RunFolder(tmp_path / "branch"), config_of(tmp_path / "branch")
    make_branch(parent, 2, config)
    branch.identity_file.unlink()
    with pytest.raises(FatalError, match="half made"):
        branch.claim(config)
    make_branch(parent, 1, config)
    assert (parent_of(branch).step, steps_on_disk(branch)) == (1, [0, 1])
    (tmp_path / "mine" / "weights").mkdir(parents=True)
    with pytest.raises(ConfigError, match="already has weights"):
        make_branch(parent, 1, config_of(tmp_path / "mine"))
    assert (tmp_path / "mine" / "weights").exists()
