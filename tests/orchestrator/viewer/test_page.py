"""The page in both browsers, on scripted run folders. test_live_page.py has what needs a live run."""

import contextlib
import re

import pytest

from orchestrator.results.status import Status, write_status
from orchestrator.results.timing import timing_line
from orchestrator.viewer import search, watcher
from tests.support.scripted_folders import (
    CALL,
    TIMING,
    ScriptedRun,
    at_an_endpoint,
    failed,
    played,
    scored,
    varied_run,
)
from tests.support.viewing import (
    as_an_earlier_release,
    collapse_and_branch,
    recipes_run,
    served,
)

pytestmark = pytest.mark.system
eventually = pytest.importorskip("tests.support.browsers").eventually
Keys = pytest.importorskip("selenium.webdriver").Keys

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b id="bold">&amp;'
TASKS, REPLIES = ".row .task", ".reply .text"
BACKGROUND = "getComputedStyle(e).backgroundColor"


@pytest.fixture
def view(page):
    with contextlib.ExitStack() as servers:

        def open_runs(*folders, at="", token="", **size):
            return page.open(f"{servers.enter_context(served(*folders, token=token))}/#{at}", **size)

        yield open_runs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return varied_run(tmp_path_factory.mktemp("page") / "run").close()


def test_curves_and_filters_lead_to_an_episode(view, folder):
    page = view(folder)
    page.expect("#rewards .band", "", "")
    page.expect_in("#totals", "Bottleneckweight sync")
    page.pointer(("#evals .plot svg", 0.5))
    page.expect_in("#tooltip", "0.333 (95%: 0.0615 to 0.792)3 episodes, 1 failed")
    page.pointer("down", "up")
    page.expect(TASKS, "e2", "e1", "e0")
    page.click("#clear")
    page.choose("[name=env]", "train/tides")
    page.find("[name=step_min]").send_keys("2")
    page.expect(TASKS, "wordy", "oban")
    page.find("[name=reward_max]").send_keys("0.55")
    page.expect(TASKS, "oban")
    page.click("#clear")
    page.choose("[name=stop]", "length")
    page.expect(TASKS, "wordy")
    page.expect(REPLIES, "And so")  # the episode that matches, not the first
    page.driver.refresh()
    page.expect(REPLIES, "And so")
    page.click(".tab")
    page.expect(REPLIES, "At noon.")
    page.driver.back()
    page.expect(REPLIES, "And so")


def test_an_episode_in_each_mode_and_in_a_narrow_window(view, folder):
    page = view(folder, at="group=7")
    page.expect(".message h3", "User", "Turn 1", "Tool", "Turn 2")
    page.expect(".reasoning .text", "Look it up.")
    page.expect(".call", "tideportOban")
    page.expect(".judge .text", "It read the table.")
    page.expect(".timing", timing_line(TIMING))
    page.expect_in(".reply footer", "model 1.50s, env 0.25s")
    page.expect(".modes button", "Text", "Raw", "Logprob", "Version")
    tokens = '[data-turn="0"] .tokens span'
    for mode in ("Logprob", "Version"):
        page.click(".modes button", mode)
        first, *others = page.each(tokens, BACKGROUND)
        assert len(set(others)) == 1 and first not in others
    assert "".join(page.texts(tokens)) == CALL + "<|im_end|>"
    page.pointer((tokens, 0.5))
    page.expect_in("#tooltip", "logprob -6 (p = 0.00248)version 0")
    page.click(".modes button", "Raw")
    page.expect_in(".message.prompt", "<|im_start|>user")
    page.resize(360, 700)
    eventually(lambda: page.js("document.documentElement.scrollWidth") <= 360)


def test_a_legends_number_stays_whole_at_800_px(view, tmp_path):
    run = ScriptedRun(tmp_path)
    for env in ("tides", "a_rather_long_name_for_an_env_" * 3):
        run.play(scored(0.328, 0.328), env=env)
    run.step()
    page = view(run.close(), width=800)
    page.expect("#rewards .legend b", "0.328", "0.328")
    legend = page.box("#rewards .legend")
    for box in page.each("#rewards .legend b", "e.getBoundingClientRect().toJSON()"):
        assert box["height"] < 25 and box["right"] <= legend["right"] + 1


def test_a_change_of_mode_keeps_the_turn(view, tmp_path):
    run = ScriptedRun(tmp_path)
    run.evaluate([played(*(["Where now?", CALL] + ["12:40", CALL] * 69))])
    page = view(run.close())
    below_the_bar = "e.getBoundingClientRect().bottom > document.querySelector('.tools').offsetHeight + 12"
    for left in (50, 30):
        page.js("arguments[0].scrollIntoView()", page.find(".more button", f"{left} more turns"))
    page.find('[data-turn="59"]')
    page.click('.bar [title^="Turn 40:"]')
    eventually(lambda: page.each(".turn", below_the_bar).index(True) == 39)
    for mode in (2, 3, 1, 4, 2, 1):
        page.pointer((f".modes button:nth-child({mode})", 0.5), "down", "up")
        page.find(f'.modes button:nth-child({mode})[aria-pressed="true"]')
        assert page.each(".turn", below_the_bar).index(True) == 39
        page.js("scrollBy(0, 10)")


def test_a_zero_reward_is_plain_to_see_in_the_dark(view, folder):
    def luminance(colour):
        scale = 1 if colour.startswith("color(") else 255
        red, green, blue = ((float(part) / scale) ** 2.2 for part in re.findall(r"[\d.]+", colour)[:3])
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    page, zero = view(folder), '.marks [title="0"]'
    page.find(zero)
    page.js("document.documentElement.style.colorScheme = 'dark'")
    outline = page.each(zero, "getComputedStyle(e).borderTopColor")[0]
    assert luminance(outline) / luminance(*page.each("#groups", BACKGROUND)) > 4.5


def test_a_run_and_its_branch_lie_over_one_another(view, tmp_path):
    page = view(*collapse_and_branch(tmp_path))
    page.expect("#rewards .entry", "hot · tides0", "cool · tides0.875")
    page.expect_in(".difference", "trainer.lr0.010.001")
    page.expect_in("#comparison td", "step 5 · Branched from hot@2")
    assert "sk-" not in page.find("body").get_attribute("textContent")
    (parent, _), (mark,) = (page.each(f"#rewards {part}", "e") for part in (".line", ".events line"))
    assert parent.get_dom_attribute("points").split()[1].split(",")[0] == mark.get_dom_attribute("x1")
    page.find("#rewards .plot svg").send_keys(Keys.DOWN, Keys.END, Keys.ENTER)
    page.expect_in(".title", "cool · tides · step 5")
    page.expect(REPLIES, "In the branch.")

    page.click(".across")
    page.expect(".history .entry b", "0", "0.875")
    page.find(".history .plot svg").send_keys(Keys.HOME, Keys.RIGHT)
    page.expect_in("#tooltip", "hot · mean reward · step 20.5")
    page.press(Keys.ENTER)
    page.expect_in(".title", "hot · tides · step 2")
    page.expect(".row .mean", "0.25", "0.5", "0.125", "0")
    page.choose("[name=run]", "1")
    page.expect_in(".title", "cool · tides · step 3")


def test_demonstrations_teachers_and_roles(view, tmp_path):
    page = view(recipes_run(tmp_path), at="group=1&show=loss")
    for name, entry in (("sft_loss", "2.5"), ("held_out_loss", "lessons2.75"), ("teacher_kl", "0.125")):
        page.expect(f'[data-metric="{name}"] .entry', entry)
    page.expect(".reply footer .chip", "no loss", "takes the loss")
    page.expect(".modes button", "Text", "Raw", "Loss")
    skipped, taken = page.each(".tokens span:first-child", BACKGROUND)
    assert skipped != taken
    page.find('[data-turn="1"] .tokens').send_keys(Keys.HOME)
    page.expect_in("#tooltip", "takes the loss")
    assert not page.texts(".failed, .bad, #failures:not([hidden])")

    page.click(".row", "taught")
    page.expect_in(".facts", "Learns froma teacher")
    page.click(".modes button", "Teacher KL")
    page.expect_in(".tempered", "temperature 0.7 and the teacher's at 1")
    page.find(".tokens").send_keys(Keys.HOME)
    page.expect_in("#tooltip", "teacher -1, KL -5")
    page.press(Keys.END)
    page.expect_in("#tooltip", "The teacher did not score it.")
    assert not page.texts(".bad")

    page.click(".row", "roles")
    page.expect(".reply .role", "pro", "con")
    page.expect_in(".facts", "Reward of pro1.25Reward of con0")
    assert page.texts(".reply footer")[0].startswith("reward 0.25advantage ")
    page.expect_in(".result summary", "92 more metrics")
    assert len(page.texts(".card.curve")) == 7
    page.choose(".metric", "train/roles")
    page.expect('[data-metric="train/roles"] .entry', "con0.5", "pro0.75")
    page.click(".add")
    page.click(".remove")
    eventually(lambda: len(page.texts(".card.curve")) == 7 and not page.texts('[data-metric="train/roles"]'))


def test_text_stays_text(view, tmp_path):
    run = ScriptedRun(tmp_path)
    call = CALL.replace("Look it up.", MARKUP).replace("Oban", MARKUP.replace('"', '\\"'))
    episode = played(MARKUP, call, MARKUP, MARKUP, explanation=MARKUP, metrics={MARKUP: 1.0}, note=MARKUP)
    run.play([episode, failed(MARKUP)], env=MARKUP, task=MARKUP, metadata={MARKUP: MARKUP}, answer=MARKUP)
    run.step()
    page = view(run.close())
    parts = (
        ".user .reasoning .call .tool .judge .note .expected .title .facts .row .metric #rewards #failures"
    )
    for part in parts.split():
        page.expect_in(part, MARKUP)
    page.click(".modes button", "Logprob")
    page.expect_in(".tokens", MARKUP)
    assert not page.texts("main img, main script, #bold")
    page.click(".tab", "failed")
    page.expect(".error .text", MARKUP)
    assert page.driver.title.endswith("Paceline")


def test_a_run_of_evals_alone_and_a_long_episode_that_loads_as_it_is_read(view, tmp_path):
    run = ScriptedRun(tmp_path)
    texts = [text for turn in range(100) for text in (f"Q{turn + 1}", f"A{turn + 1}")]
    run.evaluate(scored(1.0), env="judged", drop_reason="judge")
    run.evaluate([played("long\n" * 500 + "The end.", *texts[1:])])
    write_status(run.folder, Status(state="stopped"))
    page = view(run.close())
    page.expect_in("#notices", "judge failed on every task: judged at step 0")
    page.expect("#evals .step", "held_out")
    assert not page.texts("#rewards")
    page.find("button", "Show all 2,508 characters").send_keys(Keys.ENTER)
    page.expect_in(":focus", "The end.")
    assert len(page.texts(".turn")) == 20
    page.js("arguments[0].scrollIntoView()", page.find("button", "80 more turns"))
    eventually(lambda: len(page.texts(".turn")) == 40)
    page.click('.bar [title^="Turn 95:"]')
    page.expect(REPLIES, *(f"A{turn}" for turn in range(95, 101)))


def test_a_folder_of_an_earlier_release(view, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_READING_S", -1)  # one file a call
    page = view(as_an_earlier_release(varied_run(tmp_path)), at="stop=length")
    page.expect(TASKS, "wordy")
    page.expect(REPLIES, "And so")
    page.expect("#rewards .entry", "maps0", "tides0.625")
    page.expect("#failures button", "TimeoutError", "TimeoutError")


def test_an_empty_run_fills_as_it_goes(view, tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "_REST_S", 0.05)
    run = ScriptedRun(tmp_path, model="gone/model")
    page = view(run.close())
    page.expect("#rows", "No groups yet.")
    page.expect_in("#rewards", "No step has finished.")
    run.reopen().play(scored(0.0, 1.0))
    run.step()
    run.evaluate([at_an_endpoint("Why?", "Because.")], path="endpoint")
    run.close()
    page.expect(".message .text", "Why?", "Because.")
    page.expect("#rewards .legend", "tides0.5")
    page.click("#rows li:last-child .row")
    page.expect_in(".conversation .notice", "tokenizer")
    page.expect(REPLIES, "At noon.")


def test_the_token_comes_from_the_address_or_the_form(view, folder):
    page = view(folder, at="token=secret&group=7", token="secret")
    page.expect(".title h2", "oban")
    assert page.driver.current_url.endswith("/#group=7")
    page = view(folder, token="open (sésame)!")
    page.find("#sign-in:not([hidden]) input").send_keys("open (sésame)!", Keys.ENTER)
    eventually(lambda: len(page.texts(".row")) == 10)
