// What is listed and what is open. The open group follows the list, so the two cannot disagree.

import { choose, chosen } from "./address.js";
import { find, focus } from "./dom.js";

export const FILTERS = "env stop fate step_min step_max reward_min reward_max task task_id cause".split(" ");
export const NO_FILTERS = Object.fromEntries([...FILTERS, "page"].map((name) => [name, null]));

const ENOUGH_OF_PANE = 220;

/** The index of the run whose groups are listed. */
export function chosenRun(runs) {
  const index = Number(chosen().run);
  return runs[index] ? index : 0;
}

export const opening = (group) => ({ group, episode: null, turn: null });

/** Lists other groups. The first of them opens, unless `changes` names a group. */
export function select(changes, options) {
  choose({ page: null, ...opening(null), ...changes }, options);
  revealPane();
}

/** The pane begins on the same screen as the filters, in a narrow window too. */
export function revealPane() {
  const pane = find("#episode");
  const { top } = pane.getBoundingClientRect();
  if (top >= 0 && top <= innerHeight - ENOUGH_OF_PANE) return;
  find("#workspace").scrollIntoView();
  const focused = document.activeElement.getBoundingClientRect();
  if (focused.bottom <= 0 || focused.top >= innerHeight) focus(pane);
}
