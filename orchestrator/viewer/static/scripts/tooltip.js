// The page's one tooltip. It belongs to the element that last showed it, and goes when that does.

import { find, render } from "./dom.js";

const tooltip = find("#tooltip");
let owner = null;

/** `x` and `y` are in the window. It then scrolls with the page. */
export function showTooltip(element, x, y, content) {
  owner = element;
  render(tooltip, content);
  tooltip.hidden = false;
  const left = Math.min(x + 14, document.documentElement.clientWidth - tooltip.offsetWidth - 8);
  const top = y + 16 + tooltip.offsetHeight < innerHeight ? y + 16 : y - tooltip.offsetHeight - 20;
  tooltip.style.translate = `${scrollX + Math.max(0, left)}px ${scrollY + top}px`;
}

export function hideTooltip(element) {
  if (element === owner) tooltip.hidden = true;
}

export function hideOrphanedTooltip() {
  if (!owner?.isConnected) tooltip.hidden = true;
}

addEventListener("keydown", ({ key }) => key === "Escape" && hideTooltip(owner));
