// The SQL box, with its result as a chart and a table.

import { el } from "./dom.js";
import { runner } from "./result.js";
import { button } from "./widgets.js";

// One editor for each model, so that its text and result outlast a visit to another tab.
const editors = new Map();

export const forgetQueries = () => editors.clear();

function starter(model) {
  const first = model.tables.find((node) => node.columns.length > 0);
  return first ? `SELECT * FROM "${first.name.replaceAll('"', '""')}" LIMIT 100` : "";
}

function editor(model) {
  const text = el("textarea", { rows: 6, spellcheck: "false", "aria-label": "SQL", onkeydown }, starter(model));
  const { run: send, status, output } = runner(model.name);

  function onkeydown(event) {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    run();
  }

  function run() {
    if (text.value.trim() !== "") send({ sql: text.value });
  }

  const controls = el("div", { class: "row" }, button("Run", run, { class: "primary" }), el("kbd", {}, "Ctrl+Enter"));
  return [el("section", { class: "card editor" }, text, el("div", { class: "spread" }, controls, status)), output];
}

export const sqlTab = (content) => ({ model }) => {
  if (!editors.has(model.name)) editors.set(model.name, editor(model));
  if (!content.hasChildNodes()) content.append(...editors.get(model.name));
};
