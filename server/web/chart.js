// A query's result as lines over time, or as bars.

import { el, svg } from "./dom.js";
import * as format from "./format.js";
import { card, legend } from "./widgets.js";

const SIZE = { width: 1000, height: 240 };
const PLOT = { left: 64, right: 980, top: 14, bottom: 212 };
const MOST = { series: 6, bars: 60, dots: 120, labels: 10 };

const toNumber = (text) => (text === null ? NaN : Number(text));

// A value without a zone is read as UTC, so that the browser's daylight saving bends no line.
function toInstant(text) {
  const iso = (text ?? "").replace(" ", "T").replace(/(T.*[+-]\d\d)$/, "$1:00");
  return Date.parse(/T[\d:.]+$/.test(iso) ? `${iso}Z` : iso);
}

const scale = (low, high, from, to) => (value) =>
  high === low ? (from + to) / 2 : from + ((value - low) / (high - low)) * (to - from);

/** Round values that span `values` and zero. */
function ticks(values) {
  const low = values.reduce((a, b) => Math.min(a, b), 0);
  const high = values.reduce((a, b) => Math.max(a, b), 0);
  const rough = (high - low || 1) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.floor(low / step);
  const length = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

const tooltip = (label, series, row) => svg("title", {}, `${label}\n${series.name}: ${row[series.index]}`);

const xLabel = (x, text, anchor = "middle") => svg("text", { x, y: PLOT.bottom + 18, "text-anchor": anchor }, text);

function lines(rows, allSeries, y) {
  const x = scale(toInstant(rows[0][0]), toInstant(rows.at(-1)[0]), PLOT.left, PLOT.right);
  const xs = rows.map((row) => x(toInstant(row[0])));
  const marks = allSeries.map((series) => {
    const ys = rows.map((row) => y(toNumber(row[series.index])));
    const has = (index) => Number.isFinite(ys[index]);
    // NULL breaks the line. "h0" keeps a lone point visible.
    const step = (at, index) => (has(index - 1) ? `L${at} ${ys[index]}` : `M${at} ${ys[index]}h0`);
    const dot = (row, index) =>
      has(index) && svg("circle", { cx: xs[index], cy: ys[index], r: 3 }, tooltip(row[0], series, row));
    const d = xs.map((at, index) => (has(index) ? step(at, index) : "")).join("");
    const dots = rows.length <= MOST.dots && rows.map(dot);
    return svg("g", { class: series.colour }, svg("path", { class: "trace", d }), dots);
  });
  const atMidnight = rows.every((row) => /^.{10}([T ]00:00:00(?![.\d])|$)/.test(row[0]));
  const room = atMidnight ? 130 : 200;
  let free = 0;
  const labels = rows.map((row, index) => {
    if (xs[index] < free) return null;
    free = xs[index] + room;
    const anchor = xs[index] > SIZE.width - room / 3 ? "end" : "middle";
    return xLabel(xs[index], row[0].slice(0, atMidnight ? 10 : 19).replace("T", " "), anchor);
  });
  return [marks, labels];
}

function bars(rows, allSeries, y, labelOf) {
  const band = (PLOT.right - PLOT.left) / rows.length;
  const width = Math.min((band * 0.8) / allSeries.length, 64);
  const every = Math.ceil(rows.length / MOST.labels);
  return rows.map((row, index) => {
    const middle = PLOT.left + band * (index + 0.5);
    const label = labelOf(row, index);
    const bar = (series, position) => {
      const end = y(toNumber(row[series.index]));
      const x = middle + width * (position - allSeries.length / 2);
      const box = { x, y: Math.min(end, y(0)), width: width * 0.92, height: Math.abs(end - y(0)) };
      if (!Number.isFinite(end)) return null;
      return svg("rect", { class: `bar ${series.colour}`, ...box }, tooltip(label, series, row));
    };
    const letters = Math.floor((band * every) / 7);
    return [allSeries.map(bar), index % every === 0 && xLabel(middle, format.shorten(label, letters))];
  });
}

/** A card with the chart, or null when the result has nothing to draw. */
export function chart({ columns, rows: allRows }) {
  // The first column labels the others, unless it is the only one.
  const hasLabels = columns.length > 1;
  const numeric = columns
    .map((column, index) => ({ ...column, index }))
    .filter((column) => column.is_number && (column.index > 0 || !hasLabels));
  const allSeries = numeric.slice(0, MOST.series).map((series, index) => ({ ...series, colour: `series-${index}` }));
  if (allSeries.length === 0) return null;

  const isOverTime = /^(date|timestamp)/.test(columns[0].type);
  const rows = isOverTime
    ? allRows.filter((row) => Number.isFinite(toInstant(row[0]))).sort((a, b) => toInstant(a[0]) - toInstant(b[0]))
    : allRows.slice(0, MOST.bars);
  const values = allSeries.flatMap(({ index }) => rows.map((row) => toNumber(row[index]))).filter(Number.isFinite);
  const levels = ticks(values);
  if (values.length === 0 || !Number.isFinite(levels.at(-1) - levels[0])) return null;

  const y = scale(levels[0], levels.at(-1), PLOT.bottom, PLOT.top);
  const rule = (level) => [
    svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) }),
    svg("text", { x: PLOT.left - 8, y: y(level) + 4, "text-anchor": "end" }, format.compact(level)),
  ];
  const labelOf = (row, index) => (hasLabels ? (row[0] ?? "NULL") : String(index + 1));
  const description = `${isOverTime ? "Line" : "Bar"} chart of ${allSeries.map(({ name }) => name).join(", ")}`;
  const picture = svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${SIZE.width} ${SIZE.height}`, role: "img", "aria-label": description },
    levels.map(rule),
    isOverTime ? lines(rows, allSeries, y) : bars(rows, allSeries, y, labelOf),
  );
  const part = (shown, all, noun) =>
    shown.length < all.length &&
    el("span", { class: "small" }, `${shown.length} of ${format.plural(all.length, noun)}`);
  const names = legend(allSeries.map(({ colour, name }) => [colour, name]));
  const aside = el("div", { class: "row" }, part(rows, allRows, "row"), part(allSeries, numeric, "column"), names);
  return card("Chart", aside, picture);
}
