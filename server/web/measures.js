// A form that asks for measures by groups, and leaves the joins to the model's relationships.

import * as api from "./api.js";
import { el } from "./dom.js";
import { runner } from "./result.js";
import { button, card, empty, notice } from "./widgets.js";

const DATE_PERIODS = ["year", "quarter", "month", "week", "day"];

const compare = (op) => (value) => ({ op, value });
const listed = (op) => (text) => ({ op, value: text.split(",").map((item) => item.trim()) });

// `filter` takes the text that the user typed. The server reads it as the column's type.
const CONDITIONS = [
  { label: "=", filter: compare("=") },
  { label: "≠", filter: compare("!=") },
  { label: "<", filter: compare("<") },
  { label: "≤", filter: compare("<=") },
  { label: ">", filter: compare(">") },
  { label: "≥", filter: compare(">=") },
  { label: "is one of", filter: listed("="), hint: "a, b, c" },
  { label: "is none of", filter: listed("!="), hint: "a, b, c" },
  { label: "is NULL", filter: () => ({ op: "=", value: null }), isWhole: true },
  { label: "is not NULL", filter: () => ({ op: "!=", value: null }), isWhole: true },
];

// One panel for each model, so that its choices and result outlast a visit to another tab.
const panels = new Map();

export const forgetQuestions = () => panels.clear();

function periodsOf({ type }) {
  if (type.startsWith("timestamp")) return [...DATE_PERIODS, "hour"];
  return type === "date" ? DATE_PERIODS : [];
}

function columnPicker(tables) {
  const path = (table, column) => `${table.name}.${column.name}`;
  const columns = tables.flatMap((table) => table.columns.map((column) => ({ ...column, path: path(table, column) })));
  const group = (table) =>
    el("optgroup", { label: table.name }, table.columns.map((column) => el("option", {}, path(table, column))));
  const select = el("select", { name: "column", "aria-label": "Column" }, tables.map(group));
  return { select, chosen: () => columns[select.selectedIndex] };
}

function grouping(tables) {
  const { select, chosen } = columnPicker(tables);
  const period = el("select", { name: "period", "aria-label": "Period" });
  function adapt() {
    const options = periodsOf(chosen()).map((name) => el("option", { value: name }, `by ${name}`));
    period.replaceChildren(el("option", { value: "" }, "each value"), ...options);
    period.hidden = options.length === 0;
  }
  select.addEventListener("change", adapt);
  adapt();
  const read = () => (period.value ? `${period.value}(${chosen().path})` : chosen().path);
  return { controls: [select, period], read };
}

function filter(tables) {
  const { select, chosen } = columnPicker(tables);
  const options = CONDITIONS.map(({ label }) => el("option", {}, label));
  const condition = el("select", { name: "condition", "aria-label": "Condition" }, options);
  const value = el("input", { name: "value", "aria-label": "Value", autocomplete: "off" });
  function adapt() {
    const { hint, isWhole = false } = CONDITIONS[condition.selectedIndex];
    value.hidden = isWhole;
    value.required = !isWhole && chosen().type !== "text";
    value.placeholder = hint ?? (periodsOf(chosen()).length > 0 ? "YYYY-MM-DD" : chosen().type);
  }
  for (const control of [select, condition]) control.addEventListener("change", adapt);
  adapt();
  const read = () => ({ column: chosen().path, ...CONDITIONS[condition.selectedIndex].filter(value.value) });
  return { controls: [select, condition, value], read };
}

/** Lines that the user adds and removes. `make` returns a line's `controls`, and a function to `read` them. */
function lines(addLabel, make) {
  const readers = new Set();
  const adder = button(addLabel, () => {
    const { controls, read } = make();
    const remove = button("Remove", () => {
      readers.delete(read);
      line.remove();
      adder.focus();
    });
    const line = el("div", { class: "row" }, controls, remove);
    readers.add(read);
    adder.before(line);
    controls[0].focus();
  });
  return { adder, read: () => [...readers].map((read) => read()) };
}

const part = (id, title, ...body) =>
  el("div", { id, class: "part", role: "group", "aria-label": title }, el("h3", {}, title), el("div", {}, body));

function form(modelName, { tables, measures }) {
  if (measures.length === 0) return [card("Measures", null, empty("This model has no measures that you may use."))];
  const { run, status, output } = runner(modelName);
  const boxes = measures.map((_, index) => el("input", { type: "checkbox", checked: index === 0 }));
  const labels = measures.map(({ name, description }, index) =>
    el("label", { title: description }, boxes[index], name),
  );
  const groupings = lines("Add a grouping", () => grouping(tables));
  const filters = lines("Add a filter", () => filter(tables));

  function onsubmit(event) {
    event.preventDefault();
    const names = measures.filter((_, index) => boxes[index].checked).map(({ name }) => name);
    run({ question: { measures: names, by: [...new Set(groupings.read())], filters: filters.read() } });
  }

  const parts = [
    part("measures", "Measures", el("div", { class: "row" }, labels)),
    part("groupings", "Group by", groupings.adder),
    part("filters", "Filters", filters.adder),
    el("div", { class: "spread" }, el("button", { class: "primary" }, "Run"), status),
  ];
  return [el("form", { class: "card editor", onsubmit }, parts), output];
}

/** `load` reads the fields of a new version. The form is made anew only if they differ. */
function panel(modelName) {
  const node = el("div", { class: "content" });
  let loadedVersion = null;
  let shownFields = null;

  async function load(version) {
    if (version === loadedVersion) return;
    loadedVersion = version;
    try {
      const fields = await api.get(`${api.modelPath(modelName)}/fields`);
      if (JSON.stringify(fields) !== shownFields) node.replaceChildren(...form(modelName, fields));
      shownFields = JSON.stringify(fields);
    } catch (error) {
      loadedVersion = null; // The next poll tries again.
      if (shownFields === null) node.replaceChildren(notice("bad", error.message));
    }
  }

  return { node, load };
}

export const measuresTab = (content) => ({ model }) => {
  if (!panels.has(model.name)) panels.set(model.name, panel(model.name));
  const { node, load } = panels.get(model.name);
  load(model.version);
  if (!content.hasChildNodes()) content.append(node);
};
