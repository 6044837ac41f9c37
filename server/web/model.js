// One model's page: its header, and the tab that the address names.

import * as api from "./api.js";
import { el } from "./dom.js";
import { stateBadges } from "./freshness.js";
import { graphTab } from "./graph.js";
import { historyTab } from "./history.js";
import { measuresTab } from "./measures.js";
import { freshnessTab, overviewTab } from "./overview.js";
import { mayRefresh } from "./rights.js";
import { modelLink } from "./routes.js";
import { isActive } from "./run.js";
import { schedulesTab } from "./schedules.js";
import { sqlTab } from "./sql.js";
import { button, statusBadge } from "./widgets.js";

// `open` returns the function that draws the tab from the polled data.
const QUERY_TABS = [
  { id: "sql", label: "SQL", open: sqlTab },
  { id: "measures", label: "Measures", open: measuresTab },
];
const TABS = [
  { id: "overview", label: "Overview", open: overviewTab, needsPartitions: true },
  { id: "history", label: "History", open: historyTab, runs: 50 },
  { id: "schedules", label: "Schedules", open: schedulesTab },
  { id: "graph", label: "Graph", open: graphTab },
  ...QUERY_TABS,
];
const RESTRICTED_TABS = [{ id: "overview", label: "Overview", open: freshnessTab }, ...QUERY_TABS];

export function modelPage(route, content, act) {
  const path = api.modelPath(route.name);
  let tabs = null;
  let tab = null;
  let shown = null;

  // Asked again and again, as a role can change while the page is open.
  async function paths() {
    const { restricted } = await api.get(path);
    tabs = restricted ? RESTRICTED_TABS : TABS;
    tab = tabs.find(({ id }) => id === route.tab) ?? tabs[0];
    return {
      model: path,
      ...(!restricted && { runs: `${path}/history?limit=${tab.runs ?? 10}` }),
      ...(tab.needsPartitions && { partitions: `${path}/partitions` }),
    };
  }

  function draw(data) {
    if (shown?.tab !== tab) {
      content.replaceChildren();
      shown = { tab, draw: tab.open(content, act) };
    }
    shown.draw(data);
  }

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
      el("nav", { class: "tabs", "aria-label": "Views of the model" }, tabs.map(tabLink)),
    ];
  }

  return { paths, header, draw };
}
