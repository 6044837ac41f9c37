// Small pieces that several views share.

import { el, patch, svg } from "./dom.js";
import * as format from "./format.js";

const TONES = { succeeded: "good", failed: "bad", running: "busy", queued: "busy" };

export const badge = (text, tone = "plain", title = null) => el("span", { class: `badge ${tone}`, title }, text);

export const statusBadge = (status) => badge(status, TONES[status]);

export const empty = (text) => el("p", { class: "empty" }, text);

export const notice = (tone, text) => el("p", { class: `notice ${tone}` }, text);

export const button = (label, onclick, attributes = {}) =>
  el("button", { type: "button", key: label, onclick, ...attributes }, label);

export const time = (instant, otherwise = "never") =>
  instant ? el("time", { datetime: instant, title: format.dateTime(instant) }, format.relative(instant)) : otherwise;

export const card = (title, aside, ...body) =>
  el("section", { class: "card", key: title }, el("header", {}, el("h2", {}, title), aside), body);

/** `entries` are pairs of a swatch's class and its label. */
export const legend = (entries) =>
  el(
    "ul",
    { class: "legend" },
    entries.map(([kind, label]) => el("li", {}, el("span", { class: `swatch ${kind}` }), label)),
  );

/** A column is `{ title, cell(row), isNumber }`. */
export function table(columns, rows, keyOf = () => null) {
  const align = (column) => (column.isNumber ? "number" : null);
  const heading = (column) => el("th", { scope: "col", class: align(column) }, column.title);
  const line = (row) =>
    el("tr", { key: keyOf(row) }, columns.map((column) => el("td", { class: align(column) }, column.cell(row))));
  return el(
    "div",
    { class: "scroll" },
    el("table", {}, el("thead", {}, el("tr", {}, columns.map(heading))), el("tbody", {}, rows.map(line))),
  );
}

/** A <details> whose body is built only while it is open. The set `opened` remembers that between redraws. */
export function disclosure(opened, key, className, summary, body) {
  const ontoggle = ({ target }) => {
    if (target.open) opened.add(key);
    else opened.delete(key);
    patch(target.lastChild, target.open && body());
  };
  const open = opened.has(key);
  return el(
    "details",
    { key, class: className, open, ontoggle },
    el("summary", {}, summary),
    el("div", {}, open && body()),
  );
}

export const logo = () =>
  svg(
    "svg",
    { class: "logo", viewBox: "0 0 24 24", "aria-hidden": "true" },
    svg("rect", { width: 24, height: 24, rx: 6 }),
    svg("path", { d: "M4 10q4-5 8 0t8-1M4 16q4-5 8 0t8-1" }),
  );
