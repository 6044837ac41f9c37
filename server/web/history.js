// Runs, newest first. Each opens into its tree.

import { el, patch } from "./dom.js";
import * as format from "./format.js";
import { bandedDuration, durationLegend, origin, progressCards, runKey, runTree } from "./run.js";
import { badge, card, disclosure, empty, statusBadge, time } from "./widgets.js";

function summary(run, withModel) {
  const warnings = new Set([run, ...run.steps].flatMap((part) => part.warnings)).size;
  const rows = run.steps.reduce((total, step) => total + (step.step === "source" ? (step.rows ?? 0) : 0), 0);
  return [
    el("span", {}, statusBadge(run.status)),
    el(
      "span",
      { class: "row" },
      el("span", { class: "name" }, withModel ? `${run.model}: ${run.kind}` : run.kind),
      el("span", { class: "muted" }, origin(run)),
      warnings > 0 && badge(format.plural(warnings, "warning"), "warn"),
    ),
    el("span", { class: "muted" }, time(run.started_at, format.NONE)),
    el("span", { class: "muted" }, run.version != null && `version ${run.version}`),
    el("span", { class: "number muted" }, `${format.plural(rows, "row")} read`),
    el("span", { class: "number" }, bandedDuration(run.status === "queued" ? null : run.seconds)),
  ];
}

export function historyCard(title, runs, opened, { withModel = false } = {}) {
  const rows = runs.map((run) => disclosure(opened, runKey(run), "run", summary(run, withModel), () => runTree(run)));
  return card(title, durationLegend(), rows.length > 0 ? rows : empty("No run has finished yet."));
}

export function historyTab(content, act) {
  const opened = new Set();
  return (data) => patch(content, progressCards(data, act), historyCard("History", data.runs, opened));
}
