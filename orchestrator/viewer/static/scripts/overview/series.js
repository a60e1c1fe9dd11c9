// How curves are told apart. With one run, each has a colour. With several, each run has, and dashes do the rest.

import { make } from "../dom.js";
import { number } from "../format.js";

const COLOURS = 6;
const DASHES = [null, "5 3", "1.5 3", "8 3 1.5 3"];

export const colour = (index) => `var(--series-${index % COLOURS})`;

/** Names and styles `{run, label, points}` curves. `labels` come first, so an env has one colour in all charts. */
export function styled(curves, runs, labels = []) {
  const own = [...new Set(curves.map((curve) => curve.label))];
  const all = own.every((label) => labels.includes(label)) ? labels : own;
  return curves.map((curve) => {
    const isAlone = runs.length === 1;
    const place = isAlone ? all.indexOf(curve.label) : curve.run.index;
    const pattern = Math.floor(place / COLOURS) + (isAlone ? 0 : own.indexOf(curve.label));
    return {
      ...curve,
      key: JSON.stringify([curve.run.index, curve.label]),
      name: [!isAlone && curve.run.name, curve.label].filter(Boolean).join(" · "),
      colour: colour(place),
      dashes: DASHES[pattern % DASHES.length],
    };
  });
}

export function legend(series) {
  const stroke = ({ colour, dashes }) =>
    make(
      "svg",
      { width: 16, height: 8, "aria-hidden": "true", style: { color: colour } },
      make("line", { x1: 0, x2: 16, y1: 4, y2: 4, "stroke-dasharray": dashes }),
    );
  const entry = (curve) =>
    make(
      "span.entry",
      { key: curve.key },
      curve.name !== "" && [stroke(curve), make("span.name", { title: curve.name }, curve.name)],
      make("b", number(curve.points.at(-1).value)),
    );
  return make("div.legend", series.map(entry));
}
