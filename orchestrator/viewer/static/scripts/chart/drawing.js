// What a chart looks like: curves with a band for each point's interval, marks for events, and a tooltip's text.

import { make } from "../dom.js";
import { number, whole } from "../format.js";

const MAX_DOTS = 40;
const MAX_TEXTS = 6;

export function drawAxes({ left, right, bottom, xLabels, yLabels }) {
  return [
    yLabels.map(([at, label]) => [
      make("line.grid", { x1: left, x2: right, y1: at, y2: at }),
      make("text", { x: left - 7, y: at + 4, "text-anchor": "end" }, label),
    ]),
    xLabels.map(([at, label]) => make("text.step", { x: at, y: bottom + 17, "text-anchor": "middle" }, label)),
  ];
}

export function drawCurve({ key, points, colour, dashes }, { x, y }) {
  const trace = (valueOf) => points.map((point) => `${x(point)},${y(valueOf(point))}`);
  const edge = (side) => trace((point) => point.interval?.[side] ?? point.value);
  const whisker = (point) =>
    make("line.whisker", { x1: x(point), x2: x(point), y1: y(point.interval[0]), y2: y(point.interval[1]) });
  const dot = (point) => make("circle.dot", { cx: x(point), cy: y(point.value), r: 2.5 });
  return make(
    "g",
    { key, style: { color: colour } },
    make("polygon.band", { points: [...edge(0), ...edge(1).reverse()].join(" ") }),
    points.length === 1 && points[0].interval && whisker(points[0]),
    make("polyline.line", { points: trace((point) => point.value).join(" "), "stroke-dasharray": dashes }),
    points.length <= MAX_DOTS && points.map(dot),
  );
}

export function drawMarks({ key, points, colour }, { x, top, bottom }) {
  const mark = (point) => [
    make("line", { x1: x(point), x2: x(point), y1: top, y2: bottom }),
    make("path", { d: `M${x(point) - 4},${top - 9} h8 l-4,8 z` }),
  ];
  return make("g.events", { key, style: { color: colour } }, points.map(mark));
}

export function describe({ name }, { first, last, value, interval, note, texts }) {
  const steps = first === last ? `step ${whole(last)}` : `steps ${whole(first)} to ${whole(last)}`;
  const heading = make("div.quiet", name && `${name} · `, texts ? `after step ${whole(last)}` : steps);
  if (texts) {
    const more = texts.length > MAX_TEXTS && make("div.quiet", `and ${texts.length - MAX_TEXTS} more`);
    return [heading, texts.slice(0, MAX_TEXTS).map((text) => make("div", text)), more];
  }
  const range = interval && ` (95%: ${interval.map((end) => number(end)).join(" to ")})`;
  return [heading, make("div", make("b", number(value)), range), make("div.quiet", note)];
}
