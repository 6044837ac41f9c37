// Runs a query, and shows its result as a chart and a table.

import * as api from "./api.js";
import { chart } from "./chart.js";
import { el, patch } from "./dom.js";
import * as format from "./format.js";
import { button, card, notice, table } from "./widgets.js";

const PAGE_ROWS = 500;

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

/** `run` sends `{ sql }` or `{ question }`, and fills the elements `status` and `output`. */
export function runner(modelName) {
  const status = el("span", { class: "muted", role: "status" });
  const output = el("div", { class: "content" });
  let isRunning = false;

  async function run(query) {
    if (isRunning) return;
    isRunning = true;
    status.textContent = "Running…";
    try {
      const grid = await api.post(`${api.modelPath(modelName)}/query`, { ...query, format: "grid" });
      const rows = `${grid.truncated ? "The first " : ""}${format.plural(grid.rows.length, "row")}`;
      status.textContent = `${rows} in ${format.duration(grid.milliseconds / 1000)}`;
      output.replaceChildren(...[chart(grid), resultCard(grid)].filter(Boolean));
    } catch (error) {
      status.textContent = "";
      output.replaceChildren(el("div", { id: "query-error", role: "alert" }, notice("bad", error.message)));
    }
    isRunning = false;
  }

  return { run, status, output };
}
