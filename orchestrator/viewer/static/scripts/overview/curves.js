// The charts of all the runs. Picking a point lists the groups behind it.

import { Fetched } from "../api.js";
import { chart } from "../chart/chart.js";
import { button, find, make, render } from "../dom.js";
import { counted, whole } from "../format.js";
import { NO_FILTERS, select } from "../selection.js";
import { chooseMetrics, chosenMetrics, MAX_CHARTS, metricNames, metricSelect, splitOf, titleOf } from "./metrics.js";
import { legend, styled } from "./series.js";

const fetched = new Map();

export function showCurves(runs) {
  const envs = [...new Set(runs.flatMap((run) => run.envs.map((env) => env.slice(env.indexOf("/") + 1))))];
  const events = runs.flatMap((run) => run.events.map((event) => ({ ...event, run })));
  const card = (attributes, heading, title, curves, whenEmpty) => {
    const series = styled(curves, runs, envs);
    return make(
      "section.card.curve",
      attributes,
      make("header", heading),
      series.length
        ? chart({ title, series, events, runs, onPick: listGroups })
        : make("p.empty", whenEmpty),
      legend(series),
    );
  };
  const byEnv = (field, split) =>
    runs.flatMap((run) =>
      Object.entries(run[field]).map(([label, points]) => ({ run, label, points, env: `${split}/${label}` })),
    );
  const fixed = (id, title, split, whenEmpty) =>
    card({ id }, make("h2", title), title, byEnv(id, split), whenEmpty);

  const names = metricNames(runs);
  const charts = chosenMetrics(names);
  const chosenCard = (name, place) => {
    const heading = [
      metricSelect(names, name, (other) => chooseMetrics(charts.with(place, other))),
      make(
        "button.link.remove",
        { "aria-label": "Remove this chart", onclick: () => chooseMetrics(charts.toSpliced(place, 1)) },
        "×",
      ),
    ];
    const curves = runs.flatMap((run) => metricCurves(run, name, place));
    return card({ "data-metric": name }, heading, titleOf(name), curves, "Nothing to show yet.");
  };

  // A run of evals alone has no training reward, and nor has one of demonstrations or of a teacher alone.
  const lacksRewards = (run) =>
    !Object.keys(run.rewards).length &&
    (run.step > run.origin || (run.envs.length > 0 && run.envs.every((env) => env.startsWith("eval/"))));
  render(
    find("#curves"),
    !runs.every(lacksRewards) && fixed("rewards", "Training reward", "train", "No step has finished."),
    fixed("evals", "Eval score", "eval", "No eval has a score."),
    charts.map(chosenCard),
  );
  const unused = names.find((name) => splitOf(name) && !charts.includes(name)) ?? names[0];
  const canAdd = unused !== undefined && charts.length < MAX_CHARTS;
  render(
    find("#under-curves"),
    events.length > 0 && eventList(events, runs),
    button("button.link.add", canAdd, () => chooseMetrics([...charts, unused]), "Add a chart"),
  );
}

function metricCurves(run, name, place) {
  if (Object.hasOwn(run.metrics, name)) return [{ run, label: "", points: run.metrics[name] }];
  if (!run.figures.includes(name)) return [];
  const key = `${run.index} ${place}`;
  if (!fetched.has(key)) fetched.set(key, new Fetched());
  const { value = [] } = fetched.get(key).of("figure", { run: run.index, name }, run.revision);
  const hasOneEnv = new Set(value.map((curve) => curve.env)).size === 1;
  return value.map(({ env, part, points }) => ({
    run,
    label: part && hasOneEnv ? part : [env, part].filter(Boolean).join(" · "),
    points,
    env: `${splitOf(name) || "train"}/${env}`,
  }));
}

function listGroups({ run, env }, { first, last }) {
  select({ ...NO_FILTERS, run: run.index || null, env, step_min: first, step_max: last });
}

function eventList(events, runs) {
  const line = ({ run, step, text }) =>
    make("li", make("span.quiet", runs.length > 1 && `${run.name} · `, `after step ${whole(step)}: `), text);
  return make(
    "details.events",
    make("summary", `${counted(events.length, "event")} marked on the curves`),
    make("ol.scrolls", { tabindex: 0 }, events.map(line)),
  );
}
