import { chosen, linkTo } from "./address.js";
import { redraw } from "./redraw.js";

const TOKEN_KEY = "paceline-token";
const RETRY_MS = 1500;

/** Unlike a cookie, storage is never sent to the host's other ports. */
export function keepToken(token) {
  localStorage.setItem(TOKEN_KEY, token);
}

/** Takes the token out of the address, so that a link to an episode does not carry it. */
export function takeTokenFromAddress() {
  if (!chosen().token) return;
  keepToken(chosen().token);
  history.replaceState(null, "", linkTo({ token: null }));
}

export async function get(path, query = {}) {
  const token = localStorage.getItem(TOKEN_KEY);
  const headers = token ? { Authorization: `Bearer ${encodeURIComponent(token)}` } : {};
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { headers }).catch(() => {
    throw new Error("The viewer does not answer. Is paceline view still running?");
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response.json();
}

/** One answer of the server that a view draws from. Its arrival draws the page again. */
export class Fetched {
  #entry = null;

  /**
   * `{value, error}`, both unset while the first answer is on its way. A new `revision` asks again, and the
   * last value stands until then. `hints` are sent too, but a change in them is no reason to ask.
   */
  of(path, query, revision, hints = {}) {
    const key = JSON.stringify([path, query]);
    if (this.#entry?.key !== key) this.#entry = { key };
    const entry = this.#entry;
    const mayRetry = entry.error && Date.now() - entry.failedAt > RETRY_MS;
    if (!entry.isLoading && (entry.revision !== revision || mayRetry)) {
      Object.assign(entry, { revision, isLoading: true });
      get(path, { ...query, ...hints })
        .then(
          (value) => ({ value, error: null }),
          (error) => ({ error, failedAt: Date.now() }),
        )
        .then((outcome) => {
          Object.assign(entry, outcome, { isLoading: false });
          redraw();
        });
    }
    return entry;
  }
}
