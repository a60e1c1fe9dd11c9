// The open group: a tab per episode, then the chosen episode's result and conversation.

import { choose, chosen } from "../address.js";
import { Fetched } from "../api.js";
import { find, make, render } from "../dom.js";
import { number } from "../format.js";
import { hasFilters } from "../groups/filters.js";
import { whereFrom } from "../groups/row.js";
import { conversation } from "./conversation.js";
import { history, historyButton } from "./history.js";
import { modesFor } from "./modes.js";
import { result, toneOf } from "./result.js";
import { tools } from "./tools.js";
import { message } from "./turn.js";

const pane = find("#episode");
const fetched = new Fetched();
let reading = null;

/** While the chosen group loads, the last one stays, dimmed, so that the page does not jump. */
export function showEpisode(runs, run, list) {
  const choice = chosen();
  if (!choice.group && list.first) choose({ group: list.first.id }, { replace: true });
  const path = `groups/${encodeURIComponent(choice.group)}`;
  const { value: group, error } = choice.group ? fetched.of(path, { run: run.index }, run.revision) : {};
  const isLoading = choice.group ? !group && !error : list.isLoading || Boolean(list.first);
  pane.setAttribute("aria-busy", isLoading);
  if (isLoading) return;
  if (!group) return render(pane, make("p.empty", error?.message ?? nothingToOpen()));
  const index = episodeIndex(group, choice);
  render(
    pane,
    title(group, runs.length > 1 && run.name),
    Boolean(choice.across) && group.task_id !== null && history(runs, group),
    group.episodes.length > 1 && tabs(group, index),
    group.episodes.length ? episodeView(run, group, index, choice) : unplayed(group),
  );
}

const nothingToOpen = () =>
  hasFilters() ? "No finished group matches these filters." : "An episode appears here once a group has finished.";

/** The chosen one, or else the first for which the filters list the group. */
function episodeIndex({ episodes }, choice) {
  if (episodes[Number(choice.episode)]) return Number(choice.episode);
  const matches = (episode) => ["stop", "cause"].every((name) => !choice[name] || episode[name] === choice[name]);
  return Math.max(0, episodes.findIndex(matches));
}

function episodeView(run, group, index, choice) {
  const episode = group.episodes[index];
  const [path, count] = [`groups/${group.id}/episodes/${index}`, episode.turns.length];
  const key = `${run.id} ${run.index} ${path}`;
  if (reading?.key !== key) {
    reading = { key, ...(count && conversation(path, { run: run.index }, count, Number(choice.turn) || 0)) };
  }
  const mode = modesFor(episode, group).some(([name]) => name === choice.show) ? choice.show : "text";
  const goTo = (turn) => {
    choose({ turn: turn || null }, { replace: true });
    reading.reveal(turn);
  };
  return make(
    "div.episode",
    { key },
    result(episode, group),
    count ? [tools(episode, group, mode, goTo), reading.view(mode)] : unanswered(group),
  );
}

function title(group, runName) {
  return make(
    "header.title",
    make("h2", group.task_id ?? `Group ${group.id}`),
    make("span.quiet", runName && `${runName} · `, `${whereFrom(group)} · group ${group.id}`),
    make("span.chip", group.status, group.reason && `: ${group.reason}`),
    group.path === "endpoint" && make("span.chip", "outside endpoint"),
    group.task_id !== null && historyButton(),
  );
}

function unanswered({ prompt }) {
  return make(
    "div.conversation",
    prompt.map(message),
    make("p.empty", "The model was never asked, or never answered."),
  );
}

function unplayed(group) {
  if (group.problem) return make("p.notice.bad", group.problem);
  return make(
    "p.empty",
    group.status === "admitted" ? "This group has not finished yet." : "It was never played.",
  );
}

function tabs({ episodes }, open) {
  const tab = ({ reward, error, stop }, index) =>
    make(
      `button.tab.${toneOf(error === null ? stop : "error")}`,
      {
        "aria-pressed": String(index === open),
        title: stop,
        onclick: () => choose({ episode: index, turn: null }),
      },
      make("small", index + 1),
      error === null ? number(reward, Math.abs(reward) < 0.1 ? 1 : 3) : "failed",
    );
  return make("nav.tabs", { "aria-label": "Episodes", "data-roving": "" }, episodes.map(tab));
}
