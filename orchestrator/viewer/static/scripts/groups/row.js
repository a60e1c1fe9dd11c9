// One group in the list.

import { chosen, linkTo } from "../address.js";
import { make } from "../dom.js";
import { number } from "../format.js";
import { opening, revealPane } from "../selection.js";

const MAX_MARKS = 32;

export const isFinished = (group) => group.rewards.length + group.unscored > 0;

export function row(group) {
  const failed = group.rewards.filter((reward) => reward === null).length;
  const link = make(
    "a.row",
    {
      "data-group": group.id,
      "aria-current": String(chosen().group === String(group.id)),
      href: linkTo(opening(group.id)),
      onclick: revealPane,
    },
    make("b.task", { title: group.task_id }, group.task_id ?? `group ${group.id}`),
    marks(group),
    make("b.mean", number(group.reward)),
    make(
      "span.about",
      make("span.quiet", whereFrom(group)),
      !["trained", "evaluated"].includes(group.status) && make("span.chip", group.reason ?? group.status),
      failed > 0 && make("span.chip.bad", `${failed} failed`),
      group.truncated > 0 && make("span.chip.warn", `${group.truncated} truncated`),
      group.malformed > 0 && make("span.chip.warn", `${group.malformed} malformed`),
    ),
  );
  return make("li", { key: group.id }, link);
}

export function whereFrom(group) {
  const when =
    group.split === "eval" ? `eval at step ${group.step}` : group.step != null && `step ${group.step}`;
  return [group.env, when].filter(Boolean).join(" · ");
}

/** One square per episode, fuller for a higher reward. */
function marks({ rewards, unscored }) {
  const scored = rewards.filter((reward) => reward !== null);
  const [low, high] = [Math.min(0, ...scored), Math.max(1, ...scored)];
  const mark = (reward) =>
    reward === null
      ? make("i.failed", { title: "failed" })
      : make("i", {
          title: number(reward),
          style: { "--share": `${(100 * (reward - low)) / (high - low)}%` },
        });
  const all = [...rewards.map(mark), ...Array(unscored).fill(make("i.unscored", { title: "needs no reward" }))];
  return make("span.marks", all.slice(0, MAX_MARKS), all.length > MAX_MARKS && "…");
}
