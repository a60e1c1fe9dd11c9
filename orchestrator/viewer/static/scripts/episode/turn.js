// One turn: what was new in its prompt, then the reply.

import { make } from "../dom.js";
import { counted, number } from "../format.js";
import { fields, longText } from "./text.js";
import { tokens } from "./tokens.js";

const ROLES = {
  system: "System",
  user: "User",
  assistant: "Assistant",
  tool: "Tool",
  undecoded: "Prompt",
  prompt: "Prompt",
};

export function turnView(turn, wanted) {
  const mode = turn.is_outside ? "text" : wanted;
  return make("section.turn", { key: turn.index, "data-turn": turn.index }, branch(turn), prompt(turn, mode), reply(turn, mode));
}

function branch({ index, parent, is_outside }) {
  if (is_outside || index === 0 || parent === index - 1) return null;
  return make(
    "p.branch",
    parent === null ? "A new branch, with its whole prompt" : `A branch from turn ${parent + 1}`,
  );
}

function prompt(turn, mode) {
  if (["raw", "loss"].includes(mode)) return message({ role: "prompt", text: turn.prompt });
  // Replies inside a prompt are worked examples or a history written afresh, so they are folded.
  const repeated = turn.messages.findLastIndex(({ role }) => role === "assistant") + 1;
  const earlier = turn.messages.slice(0, repeated).map(message);
  return [
    repeated > 0 &&
      make(
        "details.earlier",
        make("summary", `${counted(repeated, "earlier message")} in the prompt`),
        earlier,
      ),
    turn.messages.slice(repeated).map(message),
  ];
}

export function message({ role, text }) {
  const isKnown = Object.hasOwn(ROLES, role);
  return make(
    `article.message.${isKnown ? role : "prompt"}`,
    make("h3", isKnown ? ROLES[role] : role),
    make("div.body", text ? longText(text, { lines: role === "system" ? 5 : 24 }) : make("i.quiet", "empty")),
  );
}

function reply(turn, mode) {
  const call = ({ name, arguments: given }) => make("div.call", make("b", name), fields(given));
  // The parser keeps a broken call out of the reply, so only the tokens show it.
  const showsTokens = mode !== "text" || (turn.malformed > 0 && !turn.is_outside);
  const isEmpty = !(turn.reasoning || turn.content || turn.calls.length || showsTokens);
  return make(
    "article.message.assistant.reply",
    make("h3", `Turn ${turn.index + 1}`, turn.role !== null && make("span.role", turn.role)),
    make(
      "div.body",
      showsTokens
        ? tokens(turn, mode)
        : [
            turn.reasoning !== "" &&
              make("details.reasoning", { open: "" }, make("summary", "Reasoning"), longText(turn.reasoning)),
            turn.content !== "" && longText(turn.content),
          ],
      isEmpty && make("i.quiet", "empty"),
      mode !== "raw" && turn.calls.map(call),
      mode === "teacher" && turn.teacher_logprobs.length > 0 && turn.temperature !== 1 && tempered(turn),
      footer(turn),
    ),
  );
}

function tempered({ temperature }) {
  return make(
    "p.tempered",
    `The sampler's logprobs are at temperature ${temperature} and the teacher's at 1, `,
    "so these are not quite the values that training uses.",
  );
}

function footer(turn) {
  const isWritten = !turn.is_outside && turn.ids.length > 0 && turn.logprobs.length === 0;
  const length = counted(turn.sampled, "token");
  const facts = isWritten ? [length] : [turn.timing, length, `temperature ${turn.temperature}`];
  return make(
    "footer",
    turn.reward !== null && make("b", `reward ${number(turn.reward)}`),
    turn.advantage !== null && make("b", `advantage ${number(turn.advantage)}`),
    make("span.quiet", facts.join(" · ")),
    turn.finish === "length" && make("span.chip.warn", "cut off by length"),
    turn.malformed > 0 && make("span.chip.warn", counted(turn.malformed, "malformed call")),
    turn.lacks_loss ? make("span.chip", "no loss") : isWritten && make("span.chip.good", "takes the loss"),
  );
}
