// The form above the list of groups. It only mirrors the address.

import { choose, chosen } from "../address.js";
import { find, make, render, setOptions } from "../dom.js";
import { FILTERS, NO_FILTERS, select } from "../selection.js";

const TYPED = ["step_min", "step_max", "reward_min", "reward_max", "task"];
const WITHOUT_A_FIELD = { task_id: "Task", cause: "Failed with" };
const form = find("#filters");
const mirrored = {};

export const hasFilters = () => FILTERS.some((name) => chosen()[name]);

export function showFilters(runs, run) {
  const choice = chosen();
  const { env = "", fate = "" } = choice;
  const options = (values, picked) =>
    [...new Set(["", ...values, picked])].map((each) => [each, each || "Any"]);
  setOptions(form.elements.env, options(run.envs, env), env);
  setOptions(form.elements.fate, options(run.fates, fate), fate);
  form.elements.run.parentElement.hidden = runs.length === 1;
  setOptions(
    form.elements.run,
    runs.map(({ index, name }) => [String(index), name]),
    String(run.index),
  );
  // Only on a change, or an update would take away a number that is half typed.
  for (const name of [...TYPED, "stop", "order"]) {
    const value = choice[name] ?? "";
    if (mirrored[name] !== value && form.elements[name].value !== value) form.elements[name].value = value;
    mirrored[name] = value;
  }
  find("#clear").setAttribute("aria-disabled", !hasFilters());
  const chip = ([name, label]) =>
    Boolean(choice[name]) &&
    make(
      "button.chip",
      { type: "button", title: "Remove this filter", onclick: () => select({ [name]: null }) },
      `${label} ${choice[name]} ×`,
    );
  render(find("#exact"), Object.entries(WITHOUT_A_FIELD).map(chip));
}

form.addEventListener("submit", (event) => event.preventDefault());

function apply({ target }) {
  const { name, value } = target;
  if (!target.validity.valid || value === (chosen()[name] ?? "")) return;
  if (name === "order") choose({ order: value, page: null }, { replace: true });
  else select({ [name]: value }, { replace: true });
}

form.addEventListener("input", apply);
form.addEventListener("change", apply);
find("#clear").addEventListener("click", () => hasFilters() && select(NO_FILTERS));
