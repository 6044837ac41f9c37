// The SQL box, with its result as a chart and a table.

import * as api from "./api.js";
import { chart } from "./chart.js";
import { el, patch } from "./dom.js";
import * as format from "./format.js";
import { button, card, notice, table } from "./widgets.js";

const PAGE_ROWS = 500;

// One editor for each model, so that its text and result outlast a visit to another tab.
const editors = new Map();

export const forgetQueries = () => editors.clear();

function starter(model) {
  const first = model.tables.find((node) => node.columns.length > 0);
  return first ? `SELECT * FROM "${first.name.replaceAll('"', '""')}" LIMIT 100` : "";
}

function resultCard(grid) {
  const columns = grid.columns.map((column, index) => ({
    title: [column.name, el("span", { class: "type" }, column.type)],
    isNumber: column.is_number,
    cell: (row) => row[index] ?? el("span", { class: "null" }, "NULL"),
  }));
  // Laying out 10,000 rows at once would freeze the page.
  const rows = el("div", { id: "result" });
  const showUpTo = (limit) =>
    patch(
      rows,
      table(columns, grid.rows.slice(0, limit)),
      limit < grid.rows.length && button("Show more rows", () => showUpTo(limit + PAGE_ROWS)),
    );
  showUpTo(PAGE_ROWS);
  return card("Result", null, rows);
}

function editor(model) {
  const text = el("textarea", { rows: 6, spellcheck: "false", "aria-label": "SQL", onkeydown }, starter(model));
  const status = el("span", { class: "muted", role: "status" });
  const output = el("div", { class: "content" });
  let isRunning = false;

  function onkeydown(event) {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    run();
  }

  async function run() {
    if (isRunning || text.value.trim() === "") return;
    isRunning = true;
    status.textContent = "Running…";
    try {
      const grid = await api.post(`${api.modelPath(model.name)}/query`, { sql: text.value, format: "grid" });
      const rows = `${grid.truncated ? "The first " : ""}${format.plural(grid.rows.length, "row")}`;
      status.textContent = `${rows} in ${format.duration(grid.milliseconds / 1000)}`;
      output.replaceChildren(...[chart(grid), resultCard(grid)].filter(Boolean));
    } catch (error) {
      status.textContent = "";
      output.replaceChildren(el("div", { id: "sql-error", role: "alert" }, notice("bad", error.message)));
    }
    isRunning = false;
  }

  const controls = el("div", { class: "row" }, button("Run", run, { class: "primary" }), el("kbd", {}, "Ctrl+Enter"));
  return [el("section", { class: "card editor" }, text, el("div", { class: "spread" }, controls, status)), output];
}

export const sqlTab = (content) => ({ model }) => {
  if (!editors.has(model.name)) editors.set(model.name, editor(model));
  if (!content.hasChildNodes()) content.append(...editors.get(model.name));
};
