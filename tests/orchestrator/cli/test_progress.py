"""What `paceline run` and `eval` print, from scripted run folders."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from orchestrator.cli.eval_summary import summarize
from orchestrator.cli.progress import progress_view
from paceline._core.config.schema import Config
from paceline._core.records import EpisodeRecord
from tests.support.scripted_folders import ScriptedRun, failed, played, scored

CAUSES = [
    ("KeyError: 'a'", "e.py:3"),
    ("KeyError: 'b'", "e.py:3"),
    ("KeyError: 'c'", "e.py:9"),
    ("OSError: \x1b[2J", "t.py:1"),
]
SHOWN = ["2 x KeyError: 'a' (e.py:3)", "1 x KeyError: 'c' (e.py:9)", "1 x OSError: \\x1b[2J (t.py:1)"]


def config_of(path, **tables):
    return msgspec.convert({"run": {"dir": str(path), "steps": 2}, "model": {"name": "m"}} | tables, Config)


def failures():
    return [replace(failed(error), error_place=place) for error, place in CAUSES]


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_step_shows_entropy_gradient_norm_and_each_cause(tmp_path, capsys):
    run = ScriptedRun(tmp_path)
    with progress_view(config_of(tmp_path, train={"envs": {"tides": {"env": "e"}}})) as view:
        run.play([*scored(0, 1), *failures()[:1]])
        run.play([*scored(0, 1), *failures()[1:]], env="maps")
        run.step(grad_norm=2e-5)
        view.refresh()
    run.close()
    step, count, *causes = lines_of(capsys.readouterr().out)[1:6]
    assert (
        step == "step 1/2 reward 0.500 loss 1.000 entropy 2.000 grad norm 2.000e-05 groups trained 2/2 10 s"
    )
    assert count == "4 of 8 episodes failed:" and causes == [SHOWN[0].replace("'a'", "'b'"), *SHOWN[1:]]


def test_a_run_without_rewards_shows_its_losses_and_what_was_too_long(tmp_path, capsys):
    run = ScriptedRun(tmp_path)
    with progress_view(
        config_of(tmp_path, train={"envs": {"tides": {"env": "e", "objective": "sft"}}})
    ) as view:
        for loss in (3.0, 1.0):
            run.play([EpisodeRecord(advantage=1.0)], objective="sft")
            run.play([failed("too long: task saga")], task="saga", objective="sft", drop_reason="too_long")
            run.step(sft_loss=loss, held_out_loss={"tides": loss + 1})
        run.close()
        view.refresh()
        view.show_ending("done")
    lines = lines_of(capsys.readouterr().out)
    assert (
        lines[1].startswith("step 1/2 sft loss 3.000 held-out loss 4.000 entropy")
        and "too_long 1" in lines[1]
    )
    assert lines[-3:] == [
        "sft loss: 3.000 at step 1 -> 1.000 at step 2",
        "held-out loss: 4.000 at step 1 -> 2.000 at step 2",
        "Conversations left out as too_long for model.max_length = 4096: 1 (saga of tides)",
    ]


def test_an_evals_summary_has_its_metrics_and_each_cause(tmp_path):
    run = ScriptedRun(tmp_path)
    metrics = {f"a long name, number {n:02}": n for n in range(40)}
    run.evaluate([played("Q", "A", metrics=metrics, role_rewards={"pro": 0.5}), *failures()])
    run.close()
    text = summarize(config_of(tmp_path, eval={"envs": {"held_out": {"env": "e"}}}))
    lines = lines_of(text)
    assert "held_out 2.0 1.0 4 0.500 0.000 1.000" in lines and "and 20 more figures, in evals.jsonl" in lines
    assert set(SHOWN) <= set(lines) and max(map(len, text.splitlines())) <= 100
    (report,) = json.loads((tmp_path / "eval-report.json").read_text())
    assert report["metrics"] == metrics and [each["count"] for each in report["failures"]] == [2, 1, 1]


@pytest.mark.parametrize(
    ("rewards", "ending"),
    [
        ((0, 1, 0.5), "The best by held_out is step 1: paceline export {}@best OUT_DIR"),
        ((1, 1, 0.5), "By held_out, no step is better than the model before training."),
    ],
)
def test_a_run_ends_by_naming_its_best_step(tmp_path, capsys, rewards, ending):
    run = ScriptedRun(tmp_path)
    for step, reward in enumerate(rewards, 1):
        run.evaluate(scored(reward))
        run.step()
        run.folder.version(step).mkdir(parents=True)
    run.close()
    envs = {"envs": {"held_out": {"env": "e"}}}
    with progress_view(
        config_of(tmp_path, train=envs, eval=envs, trainer={"keep": {"best": "held_out"}})
    ) as view:
        view.show_ending("done")
    assert capsys.readouterr().out.splitlines()[-1] == ending.format(tmp_path)
