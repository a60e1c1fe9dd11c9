// A line chart over steps. Pointer, touch and keys all move one cursor, and what is picked is what it is on.

import { make, update } from "../dom.js";
import { movedBy } from "../keyboard.js";
import { colour } from "../overview/series.js";
import { hideTooltip, showTooltip } from "../tooltip.js";
import { axes, HEIGHT } from "./axes.js";
import { describe, drawAxes, drawCurve, drawMarks } from "./drawing.js";

const KEYS = "Left and right arrows move along a curve, up and down between curves, and Enter opens a point.";
const sizes = new ResizeObserver((entries) =>
  entries.forEach(({ target, contentRect }) => {
    if (target.isConnected) update(target, { width: contentRect.width });
    else sizes.unobserve(target);
  }),
);

/** `content` is `{title, series, events, runs, onPick}`. */
export function chart(content) {
  return make(
    "div.plot",
    { key: content.title, created: (element) => sizes.observe(element) },
    (state, change) => state.width > 0 && plot(content, state, change),
  );
}

/** While the pointer is on the chart, it shows what is `held`, so that no point slides from under a click. */
function plot(latest, { width, cursor, held }, change) {
  const content = held ?? latest;
  const frame = axes(content.series, content.runs, width);
  const marks = marksOf(content, frame);
  const curves = [...content.series, ...marks];
  const place = ({ point }) => [frame.x(point), point.texts ? frame.top - 5 : frame.y(point.value)];
  const at = cursor && located(curves, cursor);

  function moveTo(svg, target, changes = {}) {
    change({ cursor: { key: target.curve.key, ...target.point }, ...changes });
    const [corner, [x, y]] = [svg.getBoundingClientRect(), place(target)];
    showTooltip(svg, corner.left + x, corner.top + y, describe(target.curve, target.point));
  }

  function follow(event) {
    const corner = event.currentTarget.getBoundingClientRect();
    const all = curves.flatMap((curve) => curve.points.map((point) => ({ curve, point })));
    // Mostly by step, so that the pointer need not be on the line.
    const distance = (each) => {
      const [x, y] = place(each);
      return 10 * Math.abs(corner.left + x - event.clientX) + Math.abs(corner.top + y - event.clientY);
    };
    moveTo(event.currentTarget, least(all, distance), { held: event.pointerType === "touch" ? null : content });
  }

  function leave({ currentTarget }) {
    change({ cursor: null, held: null });
    hideTooltip(currentTarget);
  }

  const newest = { curve: curves[0], point: curves[0].points.at(-1) };
  const pick = () => at && content.onPick(at.curve, at.point);
  const handlers = {
    onpointermove: follow,
    onpointerdown: follow,
    onpointerleave: (event) => event.pointerType !== "touch" && leave(event),
    onblur: leave,
    onclick: pick,
    onkeyup: (event) => event.key === "Tab" && moveTo(event.currentTarget, newest),
    onkeydown(event) {
      const target = stepped(event, curves, at ?? newest);
      if (target) moveTo(event.currentTarget, target);
      else if (event.key === "Enter") pick();
    },
  };
  const [cx, cy] = at ? place(at) : [];
  const isBehind = latest.runs.some((run, index) => run.step !== content.runs[index]?.step);
  return make(
    "svg",
    { width, height: HEIGHT, tabindex: 0, role: "application", "aria-label": `${content.title}. ${KEYS}`, ...handlers },
    drawAxes(frame),
    marks.map((each) => drawMarks(each, frame)),
    content.series.map((each) => drawCurve(each, frame)),
    at && make("circle.ring", { r: 5, cx, cy, stroke: at.curve.colour }),
    isBehind && make("text.held", { x: frame.left, y: 9 }, "New steps wait while you point here"),
  );
}

/** Each run's events as a curve along the top, so that the cursor reaches them too. */
function marksOf({ events = [], runs }, frame) {
  const ofRun = (run) => {
    const own = events.filter((event) => event.run === run && frame.spans(event.step));
    const points = [...Map.groupBy(own, (event) => event.step)].map(([step, same]) => ({
      first: step,
      last: step,
      texts: same.map((event) => event.text),
    }));
    const [name, tint] = runs.length > 1 ? [run.name, colour(run.index)] : ["", "var(--quiet)"];
    return { key: `events ${run.index}`, run, name, colour: tint, points };
  };
  return runs.map(ofRun).filter((curve) => curve.points.length);
}

/** The cursor's point in the present curves. Points of one step are told apart by their group. */
function located(curves, { key, last, group }) {
  const curve = curves.find((each) => each.key === key);
  const distance = (point) => Math.abs(point.last - last) + (point.group === group ? 0 : 0.5);
  return curve && { curve, point: least(curve.points, distance) };
}

function stepped(event, curves, { curve, point }) {
  if (["ArrowUp", "ArrowDown"].includes(event.key)) {
    const other = curves[movedBy(event, curves.indexOf(curve), curves.length)];
    return other && located(curves, { ...point, key: other.key });
  }
  const other = curve.points[movedBy(event, curve.points.indexOf(point), curve.points.length)];
  return other && { curve, point: other };
}

function least(items, measure) {
  const measures = items.map(measure);
  return items[measures.reduce((best, each, index) => (each < measures[best] ? index : best), 0)];
}
