// One model's page: its header, and the tab that the address names.

import * as api from "./api.js";
import { el } from "./dom.js";
import { stateBadges } from "./freshness.js";
import { graphTab } from "./graph.js";
import { historyTab } from "./history.js";
import { overviewTab } from "./overview.js";
import { mayRefresh } from "./rights.js";
import { modelLink } from "./routes.js";
import { isActive } from "./run.js";
import { schedulesTab } from "./schedules.js";
import { sqlTab } from "./sql.js";
import { button, statusBadge } from "./widgets.js";

// `open` returns the function that draws the tab from the polled data.
const TABS = [
  { id: "overview", label: "Overview", open: overviewTab, needsPartitions: true },
  { id: "history", label: "History", open: historyTab, runs: 50 },
  { id: "schedules", label: "Schedules", open: schedulesTab },
  { id: "graph", label: "Graph", open: graphTab },
  { id: "sql", label: "SQL", open: sqlTab },
];

export function modelPage(route, content, act) {
  const path = api.modelPath(route.name);
  const tab = TABS.find(({ id }) => id === route.tab) ?? TABS[0];
  const paths = { model: path, runs: `${path}/history?limit=${tab.runs ?? 10}` };
  if (tab.needsPartitions) paths.partitions = `${path}/partitions`;

  const refresh = () => act(() => api.post(`${path}/refresh`));
  const tabLink = ({ id, label }) =>
    el("a", { href: modelLink(route.name, id), "aria-current": id === tab.id && "page" }, label);

  function header({ server, model, runs }) {
    const active = runs.find((run) => run.status === "running") ?? runs.find(isActive);
    return [
      el(
        "div",
        { class: "spread" },
        el("div", { class: "row" }, el("h1", {}, model.name), stateBadges(model), active && statusBadge(active.status)),
        mayRefresh(server, model) && button("Refresh", refresh, { class: "primary" }),
      ),
      el("nav", { class: "tabs", "aria-label": "Views of the model" }, TABS.map(tabLink)),
    ];
  }

  return { paths, header, draw: tab.open(content, act) };
}
