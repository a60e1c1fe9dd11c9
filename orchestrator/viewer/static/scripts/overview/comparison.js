// Several runs side by side, with the keys in which their configs differ.

import { find, make, render } from "../dom.js";
import { counted, whole } from "../format.js";
import { originOf, stateChip } from "./header.js";
import { colour } from "./series.js";

export function showComparison(runs, differences) {
  const card = find("#comparison");
  card.hidden = runs.length === 1;
  if (card.hidden) return;
  const name = (run) =>
    make("th", { scope: "col" }, make("i.swatch", { style: { background: colour(run.index) } }), " ", run.name);
  const progress = (run) =>
    make("td", stateChip(run), [` step ${whole(run.step)}`, originOf(run)].filter(Boolean).join(" · "));
  const difference = ({ key, values }) =>
    make(
      "tr.difference",
      { key },
      make("th", { scope: "row" }, key),
      values.map((value) => make("td", value)),
    );
  const gist = differences.length ? `differ in ${counted(differences.length, "key")}` : "do not differ";
  render(
    card,
    make("summary", `${runs.length} runs, whose configs ${gist}`),
    make(
      "div.scrolls",
      { tabindex: 0, role: "group", "aria-label": "Runs" },
      make(
        "table",
        make("thead", make("tr", make("td"), runs.map(name))),
        make("tbody", make("tr", make("td"), runs.map(progress)), differences.map(difference)),
      ),
    ),
  );
}
