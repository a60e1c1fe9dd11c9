// Skip links, and lists that are one stop for Tab: in `[data-roving]`, the arrow keys move between the items.

import { find, focus } from "./dom.js";

const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };
const CURRENT = '[aria-current="true"], [aria-pressed="true"]';

const itemsOf = (list) => [...list.querySelectorAll("a, button")];

/** The index that this key leads to, or null for any other key. */
export function movedBy(event, index, count) {
  if (!Object.hasOwn(STEPS, event.key) || event.altKey || event.ctrlKey || event.metaKey) return null;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, index + STEPS[event.key]));
}

export function placeTabStops() {
  for (const list of document.querySelectorAll("[data-roving]")) {
    const items = itemsOf(list);
    const stop = items.find((item) => item === document.activeElement) ?? find(CURRENT, list) ?? items[0];
    for (const item of items) {
      const index = item === stop ? 0 : -1;
      if (item.tabIndex !== index) item.tabIndex = index;
    }
  }
}

addEventListener("focusin", placeTabStops);

addEventListener("keydown", (event) => {
  const list = event.target.closest?.("[data-roving]");
  const items = list ? itemsOf(list) : [];
  if (items.length) items[movedBy(event, items.indexOf(event.target), items.length)]?.focus();
});

// The fragment holds what is chosen, so the browser must not follow these itself.
find("#skip").addEventListener("click", (event) => {
  if (!event.target.hash) return;
  event.preventDefault();
  find("#workspace").scrollIntoView();
  const target = find(event.target.hash);
  focus(find('.row:not([tabindex="-1"])', target) ?? target);
});
