import { make } from "../dom.js";
import { counted } from "../format.js";

const CHARACTERS_PER_LINE = 120;

/** Shows the start of a long text, and the rest on request. */
export function longText(text, { lines = 40 } = {}) {
  const start = text
    .slice(0, lines * CHARACTERS_PER_LINE)
    .split("\n", lines)
    .join("\n");
  if (text.length - start.length < CHARACTERS_PER_LINE) return make("div.text", text);
  const label = `Show all ${counted(text.length, "character")}`;
  return make("div.text", ({ isWhole }, change) =>
    isWhole ? text : [`${start} … `, make("button.link", { onclick: () => change({ isWhole: true }) }, label)],
  );
}

export function fields(pairs) {
  return make(
    "dl.fields",
    pairs.map(([name, value]) => [make("dt", name), make("dd", longText(value))]),
  );
}
