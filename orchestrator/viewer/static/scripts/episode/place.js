// The reader's place in a conversation: the turn that is just below the sticky bar.

import { find } from "../dom.js";

const SLACK = 12;

const readingLine = () => find("#episode .tools")?.getBoundingClientRect().bottom ?? 0;

/** Runs `change`, and scrolls so that the same part of the same turn is below the bar afterwards. */
export function keepingPlace(change) {
  const [line, turns] = [readingLine(), [...document.querySelectorAll("#episode .turn")]];
  const isReading = find("#episode .tools")?.getBoundingClientRect().top < 1;
  const turn = isReading && turns.find((each) => each.getBoundingClientRect().bottom > line + SLACK);
  const before = turn && turn.getBoundingClientRect();
  change();
  if (!turn?.isConnected) return;
  const after = turn.getBoundingClientRect();
  const passed = line - before.top;
  // If the turn has shrunk, enough of it must remain in view for it to be the reader's turn still.
  const scaled = Math.min((passed * after.height) / before.height, after.height - 2 * SLACK);
  const wanted = passed > 0 && after.height !== before.height ? scaled : passed;
  const shift = after.top + wanted - readingLine();
  if (Math.abs(shift) >= 1) scrollBy(0, shift);
}

export function scrollToTurn(index) {
  const turn = find(`#episode [data-turn="${index}"]`);
  if (turn) scrollBy(0, turn.getBoundingClientRect().top - find("#episode .tools").offsetHeight - SLACK / 2);
}
