// How an episode came out: its figures, its reply beside the expected answer, and what went wrong.

import { make } from "../dom.js";
import { number } from "../format.js";
import { fields, longText } from "./text.js";

const MAX_FACTS = 8;
const STALLED = "It timed out in one long wait for the env, so it is not trained.";

export const toneOf = (stop) => ({ done: "plain", error: "bad" })[stop] ?? "warn";

const numbers = (metrics) => Object.entries(metrics).map(([name, value]) => [name, number(value)]);

export function result(episode, group) {
  const fact = (name, value) => make("div", make("dt", name), make("dd", value));
  const notice = (kind, title, ...content) => make(`div.notice.${kind}`, make("b", title), content);
  const folded = (title, pairs) => pairs.length > 0 && make("details", make("summary", title), fields(pairs));
  const metrics = numbers(episode.metrics).filter(([name]) => name !== "independent_reward");
  const isWritten = group.objective === "sft";
  const needsNoReward = episode.reward === null && episode.error === null;
  return make(
    "div.result",
    make(
      "dl.facts",
      needsNoReward
        ? fact("Learns from", isWritten ? "a demonstration" : "a teacher")
        : fact("Reward", number(episode.reward)),
      episode.independent_reward != null && fact("Independent reward", number(episode.independent_reward)),
      episode.role_rewards.map(([role, reward]) => fact(`Reward of ${role}`, number(reward))),
      episode.advantage != null && !needsNoReward && fact("Advantage", number(episode.advantage)),
      fact("Stop", make(`span.stop.${toneOf(episode.stop)}`, episode.stop)),
      fact("Turns", episode.turns.length),
      fact("Tokens", number(episode.tokens)),
      metrics.slice(0, MAX_FACTS).map((pair) => fact(...pair)),
    ),
    !isWritten && make("p.timing", episode.timing),
    group.answer !== null && answers(episode, group),
    episode.error !== null &&
      notice("bad.error", "Error", longText(episode.error), episode.error_place && make("code.place", episode.error_place)),
    episode.stalled && notice("bad", "Stalled", STALLED),
    Boolean(episode.explanation) && notice("judge", "Judge", longText(episode.explanation)),
    Boolean(episode.note) && notice("note", "The env's note", longText(episode.note)),
    folded(`${metrics.length - MAX_FACTS} more metrics`, metrics.slice(MAX_FACTS)),
    folded("Task and group", [...group.metadata, ...numbers(group.metrics)]),
  );
}

function answers({ last_reply }, { answer }) {
  const side = (kind, title, text, whenEmpty) =>
    make(`div.${kind}`, make("b", title), text ? longText(text, { lines: 8 }) : make("div.quiet", whenEmpty));
  return make(
    "div.answers",
    side("given", "Last reply", last_reply, last_reply === null ? "none" : "empty"),
    side("expected", "Expected answer", answer, "empty"),
  );
}
