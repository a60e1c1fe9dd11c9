import { find, make, render } from "../dom.js";
import { duration, whole } from "../format.js";

const TONES = { running: "good", done: "good", paused: "warn", stalled: "bad", failed: "bad" };

export const stateChip = ({ state }) =>
  make(`span.chip.state.${TONES[state] ?? "plain"}`, { "data-state": state }, state);

export const originOf = (run) => run.events.find((event) => event.kind === "branch")?.text;

export function showHeader(run) {
  document.title = `${run.name} · Paceline`;
  const about = [run.model, originOf(run)].filter(Boolean).join(" · ");
  render(find("#identity"), make("h1", run.name), stateChip(run), make("span.quiet", about));
  const totals = {
    Step: whole(run.step),
    Episodes: whole(run.episodes),
    Failed: whole(run.failed),
    Elapsed: run.elapsed_s == null ? null : duration(run.elapsed_s),
    Bottleneck: run.bottleneck?.replace("_", " "),
  };
  render(
    find("#totals"),
    Object.entries(totals).map(
      ([name, value]) => value != null && make("div", make("dt", name), make("dd", value)),
    ),
  );
}

export function showNotices(runs, failure) {
  const notices = ({ name, error, problem, waiting_for, unscored }) => {
    const notice = (tone, text) => make(`p.notice.${tone}`, runs.length > 1 && `${name}: `, text);
    return [
      error ? notice("bad", error) : null,
      problem ? notice("warn", problem) : null,
      waiting_for ? notice("warn", `Waiting for ${waiting_for}`) : null,
      unscored.length > 0 &&
        notice("warn", `No score, since the judge failed on every task: ${unscored.join(", ")}`),
    ];
  };
  render(find("#notices"), failure && make("p.notice.bad", failure.message), runs.map(notices));
}
