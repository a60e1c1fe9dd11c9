"""The page in both browsers, beside one live run with tool calls and a judge.

The orchestrator, runner, env and `paceline view` are real. The worker, trainer and judge are scripted.
"""

import re
import subprocess
import sys

import pytest

from orchestrator.results.status import current_status
from tests.support import scripted_tool_use
from tests.support.runs import paceline, wait_until
from tests.support.scripted_judge import judge_endpoint, scores, tagged
from tests.support.scripted_run import ROOT, ScriptedRun
from tests.support.scripted_tool_use import RIGHT, WRONG
from tests.support.viewing import on_a_thread, viewer

pytestmark = pytest.mark.system
eventually = pytest.importorskip("tests.support.browsers").eventually
Keys = pytest.importorskip("selenium.webdriver").Keys

CHART = "#rewards .plot svg"


def by_the_table(request):
    shown = tagged(request, "trajectory").items()
    return scores((key.split('"')[1], int(RIGHT in str(lines))) for key, lines in shown)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """The viewer's address. The run was stopped, resumed at another rate, and then given `paceline set`."""
    with on_a_thread(judge_endpoint(by_the_table)) as (judge, _):
        settings = [f"train.envs.low.env={scripted_tool_use.__file__}:Tides", "train.sampling.max_tokens=100"]
        settings += [f"train.envs.low.judge.url={judge}", "train.envs.low.judge.model=scripted"]
        settings += ["eval.every=10", "model.max_length=2048", "orchestrator.runners=1"]
        with ScriptedRun(tmp_path_factory.mktemp("live"), 100_000, *settings) as run:
            run.folder.logs.mkdir(parents=True)  # the output goes where Slurm would put it
            (run.home / "orchestrator.out").symlink_to(run.folder.logs / "orchestrator.log")
            run.start_role("trainer", "--seconds=1")
            supervisor = run.start(command="orchestrator")
            wait_until(run.folder.identity_file.exists)
            command = [sys.executable, "-m", scripted_tool_use.__name__, run.folder.path]
            with subprocess.Popen(command, cwd=ROOT) as worker:
                try:
                    run.reach_step(2)
                    paceline("stop", run.folder.path)
                    supervisor.wait()
                    run.start("--set=trainer.lr=0.005", command="orchestrator")
                    run.reach_step(current_status(run.folder).step + 6)
                    paceline("set", run.folder.path, "train.concurrency=64")
                    with viewer(run.folder) as url:
                        yield url
                    paceline("stop", run.folder.path)
                finally:
                    worker.kill()


def wait_for_steps(page, count):
    def step():
        return int(page.find("#totals dd").text)

    start = step()
    eventually(step, lambda now: now >= start + count)


def open_group(page):
    return re.search(r"group (\d+)", page.find(".title .quiet").text)[1]


def steps_in_tooltip(page):
    """The first and the last: on a slow machine the run gets so long that a point stands for several."""
    steps = re.findall(r"\d+", page.find("#tooltip div", "low · step").get_attribute("textContent"))
    return int(steps[0]), int(steps[-1])


def expect_steps(page, first, last):
    """The list has these steps, and the pane one of them."""
    eventually(lambda: page.each("[name^=step_]", "e.value"), lambda found: found == [str(first), str(last)])
    eventually(lambda: any(f"low · step {n} ·" in page.find(".title").text for n in range(first, last + 1)))


def is_in_view(page, selector):
    return 0 <= page.box(selector)["top"] < page.js("innerHeight") - 100


def test_a_zero_reward_stands_beside_the_expected_answer(page, live):
    page.open(f"{live}#env=train/low&reward_min=0.1&reward_max=0.9")
    eventually(
        lambda: page.js("[...document.querySelectorAll('.tab')].find((e) => e.lastChild.data == 0)")
    ).click()
    page.expect(".answers .text", WRONG, RIGHT)
    given, expected = page.box(".given"), page.box(".expected")
    assert given["top"] == expected["top"] and given["right"] <= expected["left"]
    page.expect(".call", "tideportOban")
    page.expect(".message.tool .text", "12:40")
    page.expect(".judge .text", "worth 0")
    page.expect(".note .text", "It does not match the table.")


def test_rows_stay_while_they_are_read_and_new_ones_wait_behind_a_note(page, live):
    page.open(live, height=600).find(".row")
    page.js(
        "arguments[0].scrollIntoView(), arguments[1].scrollBy(0, 150)", *map(page.find, ("#groups", "#rows"))
    )
    page.click("#rows li:nth-child(5) .row")
    page.expect_in(".title", f"group {page.each('.row', 'e.dataset.group')[4]}")
    page.js("getSelection().selectAllChildren(arguments[0])", page.find(".title h2"))

    def place():
        return (
            page.each(".row", "e.dataset.group"),
            page.box("#rows li:nth-child(5)")["top"],
            open_group(page),
        )

    before = place()
    for resting_on in ("#groups", ".title"):
        page.pointer((resting_on, 0.5))
        wait_for_steps(page, 2)
        eventually(lambda: re.fullmatch(r"Show \d+ new groups?", page.find("#news").text))
        assert place() == before
    assert page.js("String(getSelection())") == page.find(".title h2").text
    page.click("#news button")
    eventually(lambda: int(page.each(".row", "e.dataset.group")[0]) > int(before[0][0]))
    assert open_group(page) == before[2]


def test_focus_and_a_click_outlast_updates(page, live):
    page.open(f"{live}#env=train/low").find(".tab")  # an eval's group has one episode, and no tabs
    page.press(Keys.TAB, Keys.TAB, Keys.ENTER, Keys.DOWN, Keys.DOWN)
    row = page.focused()
    assert row.get_attribute("data-group") == page.each(".row", "e.dataset.group")[2]
    wait_for_steps(page, 2)
    page.press(Keys.ENTER)
    eventually(lambda: open_group(page) == row.get_attribute("data-group"))
    assert page.focused() == row

    page.pointer(("#rows li:nth-child(2)", 0.5), "down")
    wait_for_steps(page, 1)
    page.pointer("up")
    eventually(lambda: open_group(page) == page.each(".row", "e.dataset.group")[1])

    page.choose("[name=stop]", "done")
    page.find(".call")
    for name in (".tab:nth-child(2)", ".modes button:nth-child(3)", ".across", "#news button", "#clear"):
        button = page.find(name)
        button.send_keys(Keys.ENTER)
        eventually(lambda: not page.texts('[aria-busy="true"]'))
        assert page.focused() == button, name


def test_keys_pick_a_point_and_read_a_token(page, live):
    page.open(f"{live}#show=logprob").find(CHART)
    page.press(Keys.TAB, Keys.TAB, Keys.TAB)
    assert page.focused() == page.find(CHART)
    assert page.each(CHART, "getComputedStyle(e).outlineStyle") == ["solid"]
    page.press(Keys.HOME)
    start = steps_in_tooltip(page)
    page.press(Keys.RIGHT, Keys.RIGHT, Keys.LEFT)
    second = steps_in_tooltip(page)
    assert (start[0], second[0]) == (1, start[1] + 1)
    page.press(Keys.ENTER)
    expect_steps(page, *second)

    page.open(f"{live}#show=logprob&stop=done").find(".tokens")
    page.press(Keys.TAB)
    assert page.focused().text == "Skip to the episode"
    page.press(Keys.ENTER)
    for _ in range(10):
        page.press(Keys.TAB)
        if page.focused() == page.find(".tokens"):
            break
    page.press(Keys.END, Keys.LEFT)
    page.expect("#tooltip code", '"</tool_call>"')
    page.expect_in("#tooltip", "logprob -1 ")


def test_a_tap_picks_a_point_and_reads_a_token(page, live):
    page.open(f"{live}#show=logprob&stop=done", height=1200).find(".tokens")
    page.tap(".tokens span")
    page.expect("#tooltip code", '"<tool_call>"')
    page.tap(CHART, 0.01)
    expect_steps(page, 1, steps_in_tooltip(page)[1])


def test_the_pane_follows_a_point_or_a_filter_and_comes_into_view(page, live):
    page.open(f"{live}#env=train/low", 800, 700).expect_in(".title", "low · step")
    assert not is_in_view(page, "#episode")
    page.pointer(("#evals .plot svg", 0.01), "down", "up")
    page.expect_in(".title", "held_out · eval at step 0")
    assert is_in_view(page, "#episode")
    page.click("#clear")
    page.js("scrollTo(0, 0)")
    page.choose("[name=env]", "train/low")
    page.expect_in(".title", "low · ")
    assert is_in_view(page, "#episode") and is_in_view(page, "#filters")
    page.find("[name=task]").send_keys("nowhere")
    page.expect("#episode", "No finished group matches these filters.")


def test_a_click_on_a_live_chart_picks_the_step_in_the_tooltip(page, live):
    page.open(live).pointer((CHART, 0.8))
    named = steps_in_tooltip(page)
    wait_for_steps(page, 4)
    page.expect("#rewards .held", "New steps wait while you point here")
    page.pointer((CHART, 0.8), "down", "up")
    expect_steps(page, *named)


def test_a_failure_in_setup_is_counted_and_shows_its_prompt_and_place(page, live):
    page.open(f"{live}#env=train/low").click("#failures summary")
    page.find("#failures tr", "train/low").find_element("css selector", "button").click()
    page.expect_in(".error .text", "LookupError: no such harbour")
    page.expect(".message.user .text", "High tide at port 3 (train)?")
    assert re.search(r"scripted_tool_use\.py:\d+$", page.find(".place").text)


def test_the_resume_and_the_changes_are_marked_and_the_envs_metric_is_a_curve(page, live):
    page.open(live).find("#rewards .events path")
    for text in (": Resumed", "Resumed with trainer.lr: 0.01 → 0.005", "Set train.concurrency to 64"):
        eventually(lambda text=text: any(each.endswith(text) for each in page.texts(".events li")))
    page.find(CHART).send_keys(Keys.DOWN, Keys.HOME)
    page.expect_in("#tooltip", "Resumed")
    page.choose(".metric", "train/metrics.right")
    page.expect('[data-metric="train/metrics.right"] .name', "low")
