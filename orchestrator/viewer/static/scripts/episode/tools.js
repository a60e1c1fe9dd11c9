// The bar that stays above a conversation: the modes, and a way to each turn.

import { choose } from "../address.js";
import { make } from "../dom.js";
import { counted } from "../format.js";
import { modeKey, modesFor } from "./modes.js";

export function tools(episode, group, mode, goTo) {
  const button = ([name, label]) =>
    make(
      "button",
      {
        key: name,
        "aria-pressed": String(name === mode),
        onclick: () => choose({ show: name }, { replace: true }),
      },
      label,
    );
  return make(
    "div.tools",
    group.path === "endpoint"
      ? make("span.quiet", "An outside endpoint shows no tokens.")
      : make("div.modes", { role: "toolbar", "aria-label": "Mode", "data-roving": "" }, modesFor(episode, group).map(button)),
    modeKey(mode, episode),
    group.objective !== "sft" && timeline(episode.turns, goTo),
  );
}

/** Each turn's share of the time. */
function timeline(turns, goTo) {
  const total = turns.reduce((sum, turn) => sum + turn.model_s + turn.env_s, 0) || 1;
  const part = (kind, seconds) => make(`i.${kind}`, { style: { flex: `${(1000 * seconds) / total} 1 0` } });
  const segment = ({ model_s, env_s, timing }, index) =>
    make(
      "button",
      {
        title: `Turn ${index + 1}: ${timing}`,
        style: { flex: `${(1000 * (model_s + env_s)) / total + 1} 1 0` },
        onclick: () => goTo(index),
      },
      part("model", model_s),
      part("env", env_s),
    );
  return make(
    "div.timeline",
    make("span.key", "Time in", make("i.swatch.model"), "model", make("i.swatch.env"), "env"),
    make(
      "div.bar",
      { role: "toolbar", "aria-label": counted(turns.length, "turn"), "data-dense": turns.length > 60, "data-roving": "" },
      turns.map(segment),
    ),
  );
}
