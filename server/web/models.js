// The front page: every model's freshness, and the latest runs of all.

import * as api from "./api.js";
import { el, patch } from "./dom.js";
import * as format from "./format.js";
import { stateBadges } from "./freshness.js";
import { historyCard } from "./history.js";
import { hasRight } from "./rights.js";
import { modelLink } from "./routes.js";
import { progressCards } from "./run.js";
import { button, card, empty, notice, table, time } from "./widgets.js";

function modelTable(models, act) {
  if (models.length === 0) return empty("There is no model that you may read.");
  const link = (model) => el("a", { href: modelLink(model.name) }, model.name);
  const restore = (model) =>
    model.deleted &&
    hasRight(model, "administrator") &&
    button("Restore", () => act(() => api.post(`${api.modelPath(model.name)}/restore`)));
  const columns = [
    { title: "Model", cell: (model) => (model.deleted ? model.name : link(model)) },
    { title: "State", cell: (model) => el("div", { class: "row" }, stateBadges(model), restore(model)) },
    { title: "Refreshed", cell: (model) => time(model.refreshed_at) },
    { title: "Your right", cell: (model) => model.right },
    { title: "Version", isNumber: true, cell: (model) => model.version ?? format.NONE },
    { title: "Rows", isNumber: true, cell: (model) => (model.restricted ? format.NONE : format.count(model.rows)) },
    { title: "Size", isNumber: true, cell: (model) => (model.restricted ? format.NONE : format.bytes(model.bytes)) },
  ];
  return el("div", { id: "models" }, table(columns, models, (model) => model.name));
}

export function modelsPage(content, act) {
  const opened = new Set();
  return {
    paths: () => ({ runs: "history?limit=20" }),
    header({ server }) {
      const enabled = !server.schedules_enabled;
      const toggle = () => act(() => api.put("server/schedules", { enabled }));
      const label = enabled ? "Turn schedules on" : "Turn all schedules off";
      const action = server.admin && button(label, toggle, { key: "schedules" });
      return el("div", { class: "spread" }, el("h1", {}, "Models"), action);
    },
    draw(data) {
      const seesRuns = data.models.length === 0 || data.models.some((model) => !model.restricted);
      patch(
        content,
        !data.server.schedules_enabled && notice("warn", "Schedules are turned off on this server."),
        card("Freshness", null, modelTable(data.models, act)),
        progressCards(data, act),
        seesRuns && historyCard("Latest runs", data.runs, opened, { withModel: true }),
      );
    },
  };
}
