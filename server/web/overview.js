// A model at a glance: its figures, the run in progress, its partitions and its last runs.

import { el, patch } from "./dom.js";
import * as format from "./format.js";
import { historyCard } from "./history.js";
import { isActive, progressCards } from "./run.js";
import { nextRunAt, pauseNotices } from "./schedules.js";
import { timelineCard } from "./timeline.js";
import { time } from "./widgets.js";

const figure = (label, value) => el("div", { class: "card" }, el("dt", {}, label), el("dd", {}, value));

function figures({ server, model }) {
  return el(
    "dl",
    { class: "figures" },
    figure("Refreshed", time(model.refreshed_at)),
    figure("Next refresh", time(nextRunAt(server, model), "not scheduled")),
    figure("Rows", format.count(model.rows)),
    figure("Size", format.bytes(model.bytes)),
    figure("Version", model.version ?? format.NONE),
  );
}

/** The overview for a user whose role filters the model. */
export const freshnessTab = (content) => ({ model }) => {
  const facts = [figure("Refreshed", time(model.refreshed_at)), figure("Version", model.version ?? format.NONE)];
  patch(content, el("dl", { class: "figures" }, facts));
};

export function overviewTab(content, act) {
  const openTables = new Set();
  const openRuns = new Set();
  return (data) =>
    patch(
      content,
      pauseNotices(data),
      figures(data),
      progressCards(data, act),
      timelineCard(data.partitions, openTables),
      historyCard("Latest runs", data.runs.filter((run) => !isActive(run)).slice(0, 5), openRuns),
    );
}
