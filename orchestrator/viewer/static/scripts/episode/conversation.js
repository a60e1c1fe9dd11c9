// An episode's turns. They load a stretch at a time, as the reader nears the end of the last.

import { get } from "../api.js";
import { make } from "../dom.js";
import { counted } from "../format.js";
import { redraw } from "../redraw.js";
import { scrollToTurn } from "./place.js";
import { turnView } from "./turn.js";

const NO_TOKENIZER =
  "The model's tokenizer is in neither the run folder nor this machine's cache. " +
  "Messages are shown as recorded, and tokens as ids.";

/** `{view, reveal}` for an episode of `count` turns, which is read from the turn `start` on. */
export function conversation(path, query, count, start) {
  let [turns, first, lacksTokenizer, failure, latestRequest] = [[], 0, false, null, 0];
  let drawn = { mode: null, views: new WeakMap() };
  const nearEnd = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && loadMore(), {
    rootMargin: "1000px",
  });

  const loadMore = () => load(first + turns.length, { appends: true });

  async function load(from, { appends }) {
    nearEnd.disconnect();
    const request = ++latestRequest;
    const found = await get(`${path}/turns/${from}`, query).catch((error) => ({ error }));
    if (request !== latestRequest) return;
    failure = found.error ? { text: found.error.message, retry: () => load(from, { appends }) } : null;
    if (!failure) {
      [turns, first] = appends ? [[...turns, ...found.turns], first] : [found.turns, from];
      lacksTokenizer = found.lacks_tokenizer;
    }
    redraw();
  }

  async function reveal(index) {
    if (!turns[index - first]) await load(index, { appends: false });
    requestAnimationFrame(() => scrollToTurn(index));
  }

  /** A turn may have thousands of tokens, so it is described once for each mode. */
  function viewOf(turn, mode) {
    if (drawn.mode !== mode) drawn = { mode, views: new WeakMap() };
    if (!drawn.views.has(turn)) drawn.views.set(turn, turnView(turn, mode));
    return drawn.views.get(turn);
  }

  function ending() {
    const left = count - first - turns.length;
    if (failure) return make("p.notice.bad", failure.text, " ", make("button.link", { onclick: failure.retry }, "Try again"));
    if (!turns.length) return make("p.quiet", "Loading…");
    const attributes = { key: left, onclick: loadMore, created: (end) => nearEnd.observe(end) };
    return left > 0 && make("button.link", attributes, counted(left, "more turn"));
  }

  function view(mode) {
    const earlier = make("button.link", { onclick: () => reveal(0) }, `Start from the first of ${count} turns`);
    return make(
      "div.conversation",
      lacksTokenizer && make("p.notice.warn", NO_TOKENIZER),
      first > 0 && make("p.more", earlier),
      turns.map((turn) => viewOf(turn, mode)),
      make("div.more", ending()),
    );
  }

  load(Math.max(0, Math.min(Math.floor(start), count - 1)), { appends: false });
  return { view, reveal };
}
