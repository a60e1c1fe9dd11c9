// The list of groups. Its rows stay where they are until the reader asks for the new ones.

import { choose, chosen } from "../address.js";
import { Fetched } from "../api.js";
import { button, find, make, render } from "../dom.js";
import { counted, whole } from "../format.js";
import { redraw } from "../redraw.js";
import { FILTERS } from "../selection.js";
import { hasFilters } from "./filters.js";
import { isFinished, row } from "./row.js";

const fetched = new Fetched();
const list = find("#rows");
let shown = null;

/** Returns `{isLoading}`, or `{first}`: the first listed group that has episodes to show. */
export function showGroups(run) {
  const choice = chosen();
  const filters = [...FILTERS, "order", "page"].map((name) => [name, choice[name] ?? ""]);
  const query = { run: run.index, ...Object.fromEntries(filters) };
  const key = JSON.stringify([run.id, query]);
  const held = shown?.key === key ? shown.page : null;
  const ids = (page) => page?.groups.map((group) => group.id).join() ?? "";
  // A search that has files left to read is asked again at once.
  const revision = `${run.revision} ${held?.unread || 0}`;
  const { value: latest, error } = fetched.of("groups", query, revision, { held: ids(held) });
  list.setAttribute("aria-busy", !latest && !error);
  if (!latest) {
    if (error) showError(error);
    return { isLoading: !error };
  }
  if (!held) list.scrollTop = 0;
  if (!held || held.unread || !held.groups.some(isFinished)) shown = { key, page: latest };
  if (latest.unread && latest !== held && latest === shown.page) redraw();

  const { page } = shown;
  const fresh = new Map([...latest.held, ...latest.groups].map((group) => [group.id, group]));
  const groups = page.groups.map((group) => fresh.get(group.id) ?? group);
  const nothing = hasFilters() ? "No group matches these filters." : "No groups yet.";
  render(list, page.total || page.unread ? groups.map(row) : make("li.empty", nothing));
  render(find("#total"), counted(page.total, "group"), page.unread > 0 && `, ${whole(page.unread)} to check`);
  render(find("#pager"), latest.pages > 1 && pager(page.page, latest.pages));

  const waiting = latest.finished - page.finished;
  const isBehind = waiting !== 0 || ids(latest) !== ids(page);
  const note = waiting > 0 ? `Show ${counted(waiting, "new group")}` : "Show what has changed";
  const catchUp = () => {
    shown = { key, page: latest };
    list.scrollTop = 0;
    redraw();
  };
  render(find("#news"), button("button", isBehind, catchUp, isBehind ? note : "Up to date"));
  return { first: groups.find(isFinished), isLoading: page.unread > 0 };
}

function showError(error) {
  shown = null;
  ["#total", "#pager", "#news"].forEach((selector) => render(find(selector)));
  render(list, make("li.empty", error.message));
}

function pager(page, pages) {
  const to = (label, other) =>
    button("button", other >= 0 && other < pages, () => choose({ page: other || null }), label);
  return [
    to("Previous", page - 1),
    make("span.quiet", `Page ${whole(page + 1)} of ${whole(pages)}`),
    to("Next", page + 1),
  ];
}
