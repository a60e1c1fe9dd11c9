import { get, keepToken, takeTokenFromAddress } from "./api.js";
import { find } from "./dom.js";
import { showEpisode } from "./episode/episode.js";
import { keepingPlace } from "./episode/place.js";
import { showFilters } from "./groups/filters.js";
import { showGroups } from "./groups/list.js";
import { placeTabStops } from "./keyboard.js";
import { showComparison } from "./overview/comparison.js";
import { showCurves } from "./overview/curves.js";
import { showFailures } from "./overview/failures.js";
import { showHeader, showNotices } from "./overview/header.js";
import { drawWith, redraw } from "./redraw.js";
import { chosenRun } from "./selection.js";
import { hideOrphanedTooltip } from "./tooltip.js";

const POLL_MS = 2000;
let [runs, differences, failure] = [[], [], null];

async function refresh() {
  try {
    const compared = await get("runs");
    const latest = async (name, index) => {
      const news = await get("run", { run: index, ...(runs[index] && { known: runs[index].revision }) });
      return { ...runs[index], ...news, index };
    };
    runs = await Promise.all(compared.names.map(latest));
    [differences, failure] = [compared.differences, null];
  } catch (error) {
    failure = error;
  }
  redraw();
}

function draw() {
  const needsToken = failure?.status === 401;
  find("#sign-in").hidden = !needsToken;
  find("main").hidden = find("#skip").hidden = needsToken || !runs.length;
  showNotices(needsToken ? [] : runs, needsToken ? null : failure);
  if (find("main").hidden) return;
  const run = runs[chosenRun(runs)];
  showHeader(run);
  showComparison(runs, differences);
  showCurves(runs);
  showFailures(run);
  showFilters(runs, run);
  const list = showGroups(run);
  showEpisode(runs, run, list);
  placeTabStops();
  hideOrphanedTooltip();
}

async function poll() {
  if (!document.hidden || !runs.length) await refresh();
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", () => {
  takeTokenFromAddress();
  redraw();
});

find("#sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  const field = event.target.elements.token;
  keepToken(field.value.trim());
  await refresh();
  field.value = "";
  field.placeholder = "That token is wrong";
});

drawWith(() => keepingPlace(draw));
takeTokenFromAddress();
poll();
