// The chosen run's failed episodes by cause. Each cause leads to its groups.

import { find, make, render } from "../dom.js";
import { counted, whole } from "../format.js";
import { NO_FILTERS, select } from "../selection.js";

export function showFailures({ failed, failures }) {
  const card = find("#failures");
  card.hidden = !failures.length;
  const line = ({ env, cause, count, example }) =>
    make(
      "tr",
      { key: `${env} ${cause}` },
      make("td.count", whole(count)),
      make("td", env),
      make("td", make("button.link", { onclick: () => select({ ...NO_FILTERS, env, cause }) }, cause)),
      make("td.example", make("div.text", example)),
    );
  const heading = (name) => make("th", { scope: "col" }, name);
  render(
    card,
    make("summary", `${counted(failed, "episode")} failed, for ${counted(failures.length, "cause")}`),
    make(
      "div.scrolls",
      make(
        "table",
        make("thead", make("tr", ["Episodes", "Env", "Cause", "Example"].map(heading))),
        make("tbody", { "data-roving": "" }, failures.map(line)),
      ),
    ),
  );
}
