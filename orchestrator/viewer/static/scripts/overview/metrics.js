// The charts that the reader chooses: what they can show, and what they show at first.

import { choose, chosen } from "../address.js";
import { make } from "../dom.js";

export const MAX_CHARTS = 10;

const RECIPES = ["sft_loss", "held_out_loss", "teacher_kl"];
const SECTIONS = { "": "Steps", train: "Training, by env", eval: "Evals, by env" };
const TITLES = {
  reply_tokens: "Reply tokens",
  turns: "Turns",
  roles: "Reward by role",
  stops: "Stop reasons",
  tasks: "Task outcomes",
  failures: "Failures",
};

export const metricNames = (runs) =>
  [...new Set(runs.flatMap((run) => [...Object.keys(run.metrics), ...run.figures]))].sort();

export const splitOf = (name) => /^(train|eval)\//.exec(name)?.[1] ?? "";

export function chosenMetrics(names) {
  try {
    const charts = JSON.parse(chosen().charts);
    if (charts.every((name) => typeof name === "string")) return charts.slice(0, MAX_CHARTS);
  } catch {} // none are chosen
  const firstOf = (...wanted) => wanted.find((name) => names.includes(name));
  const defaults = [
    ...RECIPES.filter((name) => names.includes(name)),
    firstOf(chosen().metric, "entropy", "loss"),
    firstOf("train/reply_tokens", "eval/reply_tokens"),
  ];
  return [...new Set(defaults.filter(Boolean))];
}

export const chooseMetrics = (charts) => choose({ charts: JSON.stringify(charts) }, { replace: true });

export function titleOf(name) {
  const split = splitOf(name);
  if (!split) return name;
  const field = name.slice(split.length + 1);
  const title = Object.hasOwn(TITLES, field) ? TITLES[field] : field;
  return split === "eval" ? `${title} (eval)` : title;
}

export function metricSelect(names, value, onChoice) {
  const isOwn = (name) => name.includes("/metrics.");
  const all = [...new Set([...names, value])].sort((one, other) => isOwn(one) - isOwn(other));
  const section = ([split, label]) => {
    const options = all
      .filter((name) => splitOf(name) === split)
      .map((name) => make("option", { key: name, value: name }, titleOf(name)));
    return options.length > 0 && make("optgroup", { label }, options);
  };
  return make(
    "select.metric",
    { "aria-label": "Metric", value, onchange: ({ target }) => onChoice(target.value) },
    Object.entries(SECTIONS).map(section),
  );
}
