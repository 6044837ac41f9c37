// One run as a tree: tables with their steps, then checks and scripts.

import * as api from "./api.js";
import { el } from "./dom.js";
import * as format from "./format.js";
import { mayRefresh } from "./rights.js";
import { button, empty, legend, notice, statusBadge, table } from "./widgets.js";

const BANDS = [
  { minutes: 10, label: "under 10 min" },
  { minutes: 30, label: "to 30 min" },
  { minutes: 90, label: "to 90 min" },
  { minutes: Infinity, label: "longer" },
];

export const isActive = (run) => run.status === "queued" || run.status === "running";

export const runKey = (run) => `${run.model}/${run.id}`;

export const origin = (run) => (run.schedule ? `schedule ${run.schedule}` : run.user && `by ${run.user}`);

export const durationLegend = () => legend(BANDS.map(({ label }, index) => [`band-${index}`, label]));

export function bandedDuration(seconds) {
  if (seconds == null) return el("span", {}, format.NONE);
  const index = BANDS.findIndex(({ minutes }) => seconds < minutes * 60);
  return el("span", { class: `duration band-${index}`, title: BANDS[index].label }, format.duration(seconds));
}

function branch(name, steps, label) {
  const has = (status) => steps.some((step) => step.status === status);
  const status = ["failed", "running", "cancelled"].find(has) ?? "succeeded";
  const seconds = steps.reduce((total, step) => total + (step.seconds ?? 0), 0);
  const leaves = steps.map((step) => ({ ...step, label: label(step), isLeaf: true }));
  return steps.length > 0 ? [{ label: name, status, seconds }, ...leaves] : [];
}

function branches(steps) {
  const ofKind = (...kinds) => steps.filter((step) => kinds.includes(step.step));
  const tables = Map.groupBy([...ofKind("source"), ...ofKind("transform")], (step) => step.name);
  return [
    ...[...tables].flatMap(([name, own]) => branch(name, own, (step) => step.step)),
    ...branch("Checks", ofKind("check"), (step) => step.name),
    ...branch("Scripts", ofKind("script"), (step) => step.name),
  ];
}

const explanation = (step) => [
  step.action,
  step.reason ? el("span", { class: "muted" }, step.action ? ": " : null, step.reason) : null,
  step.warnings?.map((warning) => el("div", { class: "warning" }, warning)),
];

const rate = ({ rows, seconds }) => (rows > 0 && seconds > 0 ? format.count(rows / seconds) : format.NONE);

const COLUMNS = [
  { title: "Step", cell: (node) => el("span", { class: node.isLeaf ? "leaf" : "name" }, node.label) },
  { title: "Status", cell: (node) => statusBadge(node.status) },
  { title: "Action", cell: explanation },
  { title: "Rows", isNumber: true, cell: (node) => node.isLeaf && format.count(node.rows) },
  { title: "Rows/s", isNumber: true, cell: (node) => node.isLeaf && rate(node) },
  { title: "Partitions changed", isNumber: true, cell: (node) => node.isLeaf && format.count(node.partitions_changed) },
  { title: "Duration", isNumber: true, cell: (node) => bandedDuration(node.seconds) },
];

export function runTree(run) {
  const nothing = isActive(run) ? "No step has started yet." : "This run has no steps.";
  return el(
    "div",
    { class: "tree" },
    run.error ? notice("bad", run.error) : null,
    run.warnings.map((warning) => notice("warn", warning)),
    run.steps.length > 0 ? table(COLUMNS, branches(run.steps)) : empty(nothing),
  );
}

/** A card for each run that is running or queued, the running ones first. */
export function progressCards({ server, models, runs }, act) {
  const having = (status) => runs.filter((run) => run.status === status);
  return [...having("running"), ...having("queued")].map((run) => {
    const model = models.find(({ name }) => name === run.model);
    const isRunning = run.status === "running";
    const cancel = () => act(() => api.post(`${api.modelPath(run.model)}/runs/${encodeURIComponent(run.id)}/cancel`));
    const title = el(
      "div",
      { class: "row" },
      el("h2", {}, `${run.model}: ${run.kind}`),
      statusBadge(run.status),
      el("span", { class: "muted" }, origin(run)),
      isRunning && bandedDuration(run.seconds),
    );
    return el(
      "section",
      { class: "card progress", key: runKey(run) },
      el("header", {}, title, model && mayRefresh(server, model) && button("Cancel", cancel)),
      isRunning && runTree(run),
    );
  });
}
