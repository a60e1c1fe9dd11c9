// A reply token by token, exactly as it was sampled. Pointer, touch and keys all move one cursor.

import { find, make } from "../dom.js";
import { counted, number } from "../format.js";
import { movedBy } from "../keyboard.js";
import { hideTooltip, showTooltip } from "../tooltip.js";
import { klAt, logprobAt, tokenColour } from "./modes.js";

const AT_ONCE = 4000;

export function tokens(turn, mode) {
  const spansIn = (element) => [...element.children].filter((child) => child.localName === "span");
  const cursorIn = (element) => find("[data-cursor]", element);

  function leave({ currentTarget: element }) {
    cursorIn(element)?.toggleAttribute("data-cursor", false);
    hideTooltip(element);
  }

  function moveTo(event, index) {
    const element = event.currentTarget;
    const span = spansIn(element)[index];
    leave(event);
    if (!span) return;
    span.toggleAttribute("data-cursor", true);
    if (event instanceof KeyboardEvent) span.scrollIntoView({ block: "nearest" });
    const { left, bottom } = span.getBoundingClientRect();
    showTooltip(element, left, bottom - 8, describe(turn, index));
  }

  const follow = (event) => moveTo(event, spansIn(event.currentTarget).indexOf(event.target));
  const attributes = {
    key: "tokens",
    tabindex: 0,
    role: "group",
    "aria-label": "Tokens. The left and right arrows read them.",
    onpointermove: follow,
    onpointerdown: follow,
    onpointerleave: (event) => event.pointerType !== "touch" && leave(event),
    onblur: leave,
    onkeyup: (event) => event.key === "Tab" && event.target === event.currentTarget && moveTo(event, 0),
    onkeydown(event) {
      if (["ArrowUp", "ArrowDown"].includes(event.key)) return; // they scroll
      const spans = spansIn(event.currentTarget);
      const index = movedBy(event, spans.indexOf(cursorIn(event.currentTarget)), spans.length);
      if (index !== null) moveTo(event, index);
    },
  };

  function token(id, index) {
    const text = turn.pieces?.[index] ?? `${id} `;
    // The colour of a line break, or of the first part of a character, needs a sign to show on.
    const sign = /^\n*$/.test(text) && (text ? "↵" : "·");
    return make("span", { "data-sign": sign, style: { background: tokenColour(mode, turn, index) } }, text);
  }

  return make("div.text.tokens", attributes, ({ count = AT_ONCE }, change) => {
    const showAll = () => change({ count: turn.ids.length });
    const more = make("button.link", { onclick: showAll }, `Show all ${counted(turn.ids.length, "token")}`);
    return [turn.ids.slice(0, count).map(token), count < turn.ids.length && [" … ", more]];
  });
}

function describe(turn, index) {
  const [logprob, teacher] = [turn.logprobs, turn.teacher_logprobs].map((all) => logprobAt(all, index));
  const wasSampled = logprob !== undefined;
  return [
    make("div", make("code", turn.pieces ? JSON.stringify(turn.pieces[index]) : ""), ` id ${turn.ids[index]}`),
    wasSampled && make("div", "logprob ", make("b", String(logprob)), ` (p = ${number(Math.exp(logprob))})`),
    teacher !== undefined && make("div", `teacher ${teacher}, KL `, make("b", number(klAt(turn, index)))),
    teacher === undefined && turn.teacher_logprobs.length > 0 && make("div", "The teacher did not score it."),
    make("div.quiet", wasSampled ? `version ${turn.versions[index]}` : turn.lacks_loss ? "no loss" : "takes the loss"),
  ];
}
