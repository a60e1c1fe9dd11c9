// Where a chart's points and labels go.

import { number, whole } from "../format.js";

export const HEIGHT = 140;
const MARGIN = { top: 12, right: 14, bottom: 22 };
const DIGIT_WIDTH = 6.6;
const TICK_DIGITS = 6;

/** All charts of the same runs span the same steps. */
export function axes(series, runs, width) {
  const points = series.flatMap((curve) => curve.points);
  const [low, high] = valueRange(points);
  const yTicks = ticks(low, high, 4);
  const left = 10 + DIGIT_WIDTH * Math.max(...yTicks.map((tick) => number(tick, TICK_DIGITS).length));
  const [right, top, bottom] = [width - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
  const [start, end] = extremes([...runs.flatMap((run) => [run.origin, run.step]), ...points.map((point) => point.last)]);
  const hasSteps = end > start;
  const stepToX = scale(start, end, left, right);
  // With only one step there is no axis to speak of, so the curves stand side by side.
  const placeToX = scale(-1, points.length, left, right);
  const x = (point) => (hasSteps ? stepToX(point.last) : placeToX(points.indexOf(point)));
  const y = scale(low, high, bottom, top);
  const room = Math.floor((placeToX(1) - placeToX(0)) / DIGIT_WIDTH);
  const xLabels = hasSteps
    ? ticks(start, end, Math.max(2, width / 80))
        .filter(Number.isInteger)
        .map((tick) => [stepToX(tick), whole(tick)])
    : series.map(({ name, points }) => [x(points[0]), shortened(name, room)]);
  const yLabels = yTicks.map((tick) => [y(tick), number(tick, TICK_DIGITS)]);
  const spans = (step) => hasSteps && step >= start && step <= end;
  return { x, y, left, right, top, bottom, xLabels, yLabels, spans };
}

const extremes = (values) =>
  values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);

function valueRange(points) {
  const [low, high] = extremes(points.flatMap((point) => [point.value, ...(point.interval ?? [])]));
  const isFlat = high - low <= 1e-4 * Math.abs(high);
  const room = isFlat ? Math.abs(high) / 2 || 1 : (high - low) / 20;
  return [low >= 0 ? Math.max(0, low - room) : low - room, high + room];
}

/** Keeps the end, which is where the names in a suite differ. */
const shortened = (name, room) => (name.length > room ? `…${name.slice(name.length - room + 1)}` : name);

const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);

/** Round numbers between `low` and `high`, about `count` of them. */
function ticks(low, high, count) {
  const rough = (high - low) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit * 1.5 >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}
