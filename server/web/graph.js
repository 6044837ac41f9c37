// The dependency graph. Searching narrows it, and choosing a node marks its lineage.

import { el, patch, svg } from "./dom.js";
import * as format from "./format.js";
import { NODE, layOut, lineage, link } from "./layout.js";
import { button, card, empty, legend, table } from "./widgets.js";

const KINDS = ["source", "table", "derived", "view", "check", "script"];
const ZOOM = { step: 1.25, least: 0.2, most: 2 };
const COLUMNS = [
  { title: "Column", cell: (column) => column.name },
  { title: "Type", cell: (column) => el("code", {}, column.type) },
];

function edgePath([first, ...rest]) {
  let [x, y] = [first.x + NODE.width, first.y];
  let path = `M${x} ${y}`;
  for (const slot of rest) {
    const middle = (x + slot.x) / 2;
    path += `C${middle} ${y} ${middle} ${slot.y} ${slot.x} ${slot.y}`;
    [x, y] = [slot.x + NODE.width, slot.y];
    path += slot.node ? "m-5 -4l5 4l-5 4" : `H${x}`;
  }
  return path;
}

function nodeBox({ node, x, y }, isChosen, isFaded, choose) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    choose();
  };
  return svg(
    "g",
    {
      key: node.id,
      class: `node kind-${node.kind}${isFaded ? " faded" : ""}`,
      transform: `translate(${x} ${y - NODE.height / 2})`,
      tabindex: 0,
      role: "button",
      "aria-pressed": String(isChosen),
      onclick: choose,
      onkeydown,
    },
    svg("title", {}, `${node.kind} ${node.name}`),
    svg("rect", { ...NODE, rx: 6 }),
    svg("circle", { cx: 14, cy: NODE.height / 2, r: 4.5 }),
    // An inner viewport clips a name of wide letters.
    svg(
      "svg",
      { width: NODE.width - 4, height: NODE.height },
      svg("text", { x: 26, y: NODE.height / 2 }, format.shorten(node.name, 20)),
    ),
  );
}

function inspector(node) {
  const names = (nodes) => nodes.map(({ name }) => name).join(", ") || "nothing";
  return el(
    "div",
    { class: "inspector", key: "inspector" },
    el("h3", {}, node.name, " ", el("span", { class: "muted" }, node.kind)),
    node.columns.length > 0 && table(COLUMNS, node.columns),
    el("p", { class: "small" }, `Uses ${names(node.inputs)}.`),
    el("p", { class: "small" }, `Used by ${names(node.outputs)}.`),
  );
}

export function graphTab(content) {
  let definition = null;
  let nodes = [];
  let search = "";
  let chosenId = null;
  let zoom = 1;

  function picture(shown, chosen) {
    const { slots, edges, width, height } = layOut(shown);
    const marked = chosen ? lineage([chosen]) : new Set(shown);
    const edge = ({ from, to, route }) =>
      svg("path", { class: marked.has(from) && marked.has(to) ? "edge" : "edge faded", d: edgePath(route) });
    const box = (slot) =>
      nodeBox(slot, slot.node === chosen, !marked.has(slot.node), () => {
        chosenId = slot.node === chosen ? null : slot.node.id;
        draw();
      });
    const size = { viewBox: `0 0 ${width} ${height}`, width: width * zoom, height: height * zoom };
    return svg("svg", { ...size, role: "group", "aria-label": "Dependencies" }, edges.map(edge), slots.map(box));
  }

  function tools() {
    const oninput = ({ target }) => {
      search = target.value.trim().toLowerCase();
      draw();
    };
    const zoomBy = (factor) => () => {
      zoom = Math.min(Math.max(zoom * factor, ZOOM.least), ZOOM.most);
      draw();
    };
    return el(
      "div",
      { class: "row" },
      legend(KINDS.filter((kind) => nodes.some((node) => node.kind === kind)).map((kind) => [`kind-${kind}`, kind])),
      el("input", { type: "search", placeholder: "Find a table", "aria-label": "Find a table", oninput }),
      button("−", zoomBy(1 / ZOOM.step), { "aria-label": "Zoom out" }),
      button("+", zoomBy(ZOOM.step), { "aria-label": "Zoom in" }),
    );
  }

  function draw() {
    const related = lineage(nodes.filter((node) => node.name.toLowerCase().includes(search)));
    const shown = nodes.filter((node) => related.has(node));
    const chosen = shown.find((node) => node.id === chosenId);
    const canvas = el("div", { class: "canvas" }, shown.length > 0 ? picture(shown, chosen) : empty("No match."));
    patch(content, card("Dependencies", tools(), el("div", { class: "graph" }, canvas, chosen && inspector(chosen))));
  }

  return ({ model }) => {
    const latest = JSON.stringify(model.tables);
    if (latest === definition) return;
    definition = latest;
    nodes = link(model.tables);
    draw();
  };
}
