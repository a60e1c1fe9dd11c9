// The ways to show a conversation, and the colour that each gives a token.

import { make } from "../dom.js";
import { colour } from "../overview/series.js";

const DEEPEST_LOGPROB = -8;
const LARGEST_KL = 4;

const tint = (hue, share) => `color-mix(in srgb, ${hue} ${share.toFixed(1)}%, transparent)`;
// The root keeps small values visible.
const strength = (share) => 70 * Math.sqrt(Math.max(0, Math.min(1, share)));
const byVersion = (version) => tint(colour(version), 30);
const byLogprob = (logprob) => tint("var(--surprise)", strength(logprob / DEEPEST_LOGPROB));
const byKl = (kl) => tint(kl > 0 ? "var(--surprise)" : "var(--accent)", strength(Math.abs(kl) / LARGEST_KL));
const byLoss = (takesLoss) => tint("var(--good)", takesLoss ? 28 : 0);

/** JSON has no minus infinity, so that arrives as null. Undefined where nothing was recorded. */
export const logprobAt = (logprobs, index) => (logprobs[index] === null ? -Infinity : logprobs[index]);

/** The sampler's logprob less the teacher's. NaN if either is missing. */
export const klAt = (turn, index) => logprobAt(turn.logprobs, index) - logprobAt(turn.teacher_logprobs, index);

const wasSampled = (episode) => episode.versions.length > 0;
const scale = (values, colourOf) => values.map((value) => [colourOf(value), String(value)]);

const MODES = {
  text: { label: "Text" },
  raw: { label: "Raw" },
  logprob: {
    label: "Logprob",
    suits: wasSampled,
    colour: (turn, index) => index < turn.logprobs.length && byLogprob(logprobAt(turn.logprobs, index)),
    key: () => scale([0, -0.5, -2, DEEPEST_LOGPROB], byLogprob),
  },
  version: {
    label: "Version",
    suits: wasSampled,
    colour: (turn, index) => index < turn.versions.length && byVersion(turn.versions[index]),
    key: (episode) => episode.versions.map((each) => [byVersion(each), `version ${each}`]),
  },
  teacher: {
    label: "Teacher KL",
    suits: (episode) => episode.has_teacher,
    colour: (turn, index) => !Number.isNaN(klAt(turn, index)) && byKl(klAt(turn, index)),
    key: () => scale([-LARGEST_KL, -0.5, 0, 0.5, LARGEST_KL], byKl),
  },
  loss: {
    label: "Loss",
    suits: (episode, group) => group.objective === "sft",
    colour: (turn) => byLoss(!turn.lacks_loss),
    key: () => [[byLoss(true), "takes the loss"]],
  },
};

/** `[name, label]` of the modes that this episode has the records for. */
export function modesFor(episode, group) {
  if (group.path === "endpoint") return [["text", MODES.text.label]];
  const suited = Object.entries(MODES).filter(([, { suits }]) => suits?.(episode, group) ?? true);
  return suited.map(([name, { label }]) => [name, label]);
}

export const tokenColour = (mode, turn, index) => MODES[mode].colour?.(turn, index) || null;

export function modeKey(mode, episode) {
  const entry = ([background, label]) => [make("i.swatch", { style: { background } }), label];
  return MODES[mode].key && make("span.key", MODES[mode].key(episode).map(entry));
}
