// The open group's task across steps, in all the runs. Picking a point opens that visit.

import { choose, chosen } from "../address.js";
import { Fetched } from "../api.js";
import { chart } from "../chart/chart.js";
import { make } from "../dom.js";
import { counted } from "../format.js";
import { legend, styled } from "../overview/series.js";
import { NO_FILTERS, select } from "../selection.js";

const fetched = [];

export function historyButton() {
  const isOpen = Boolean(chosen().across);
  const onclick = () => choose({ across: isOpen ? null : 1 }, { replace: true });
  return make("button.link.across", { "aria-expanded": String(isOpen), onclick }, "This task across steps");
}

export function history(runs, group) {
  const task = { env: `${group.split}/${group.env}`, task_id: group.task_id };
  const curveOf = (run) => {
    const query = { run: run.index, ...task };
    const { value = [] } = (fetched[run.index] ??= new Fetched()).of("visits", query, run.revision);
    const points = value.map(({ group, step, reward, episodes }) => ({
      group,
      first: step,
      last: step,
      value: reward,
      note: `group ${group}, ${counted(episodes, "episode")}`,
    }));
    return { run, label: "mean reward", points };
  };
  const series = styled(runs.map(curveOf).filter((curve) => curve.points.length), runs);
  const open = (changes) => select({ ...NO_FILTERS, ...task, order: "oldest", ...changes });
  const onPick = ({ run }, point) => open({ run: run.index || null, group: point.group });
  return make(
    "section.history.curve",
    series.length
      ? chart({ title: `${group.task_id} across steps`, series, runs, onPick })
      : make("p.empty", "No visit has a reward yet."),
    make("footer", legend(series), make("button.link", { onclick: () => open({ group: group.id }) }, "List every visit")),
  );
}
