// Each table's partitions, from the oldest to the newest.

import { el } from "./dom.js";
import * as format from "./format.js";
import { card, disclosure, empty, legend, table, time } from "./widgets.js";

const MODES = ["archive", "import", "live"];
const OFF_THE_LINE = ["all", "undated", "future"];
const DAY_MS = 86400000;
const OPEN_ENDED_DAYS = 45;

const isDated = (partition) => Boolean(partition.range_start) && !OFF_THE_LINE.includes(partition.name);

// To scale, a day beside a year would be too thin to see or point at.
function weight(start, end) {
  const days = end ? (Date.parse(end) - Date.parse(start)) / DAY_MS : OPEN_ENDED_DAYS;
  return Math.sqrt(Math.max(days, 1));
}

function range({ range_start: start, range_end: end }) {
  if (!start) return null;
  return end ? `${start} until before ${end}` : `from ${start}`;
}

const tooltip = (partition) =>
  [
    `${partition.name} (${partition.mode})`,
    range(partition),
    partition.row_count != null && `${format.plural(partition.row_count, "row")}, ${format.bytes(partition.bytes)}`,
    partition.refreshed_at && `refreshed ${format.dateTime(partition.refreshed_at)}`,
  ]
    .filter(Boolean)
    .join("\n");

function line(dated) {
  const blocks = dated.map((partition, index) => {
    const { name, mode, range_start: start, range_end: end } = partition;
    const before = dated[index - 1]?.range_end;
    return [
      before && before < start ? el("span", { style: { flexGrow: weight(before, start) } }) : null,
      el(
        "span",
        { class: `partition ${mode}`, title: tooltip(partition), style: { flexGrow: weight(start, end) } },
        el("span", { class: name.length > 4 ? "long" : "short" }, name),
      ),
    ];
  });
  const since = (mode) => {
    const first = dated.find((partition) => partition.mode === mode);
    return first && `${mode} from ${first.range_start}`;
  };
  const [oldest, ...newer] = MODES.map(since).filter(Boolean);
  return el(
    "span",
    { class: "line" },
    el("span", { class: dated.length > 150 ? "blocks dense" : "blocks" }, blocks),
    el("span", { class: "spread small" }, el("span", {}, oldest), el("span", {}, newer.join(" · "))),
  );
}

const COLUMNS = [
  { title: "Partition", cell: (partition) => partition.name },
  { title: "Mode", cell: (partition) => partition.mode },
  { title: "Range", cell: (partition) => range(partition) ?? format.NONE },
  { title: "Refreshed", cell: (partition) => time(partition.refreshed_at, format.NONE) },
  { title: "Rows", isNumber: true, cell: (partition) => format.count(partition.row_count) },
  { title: "Size", isNumber: true, cell: (partition) => format.bytes(partition.bytes) },
];

function tableRow([name, partitions], opened) {
  const dated = partitions.filter(isDated).sort((a, b) => a.range_start.localeCompare(b.range_start));
  const others = partitions.filter((partition) => !isDated(partition));
  const chip = (partition) =>
    el("span", { class: `chip ${partition.mode}`, title: tooltip(partition) }, partition.name);
  const sum = (field) => partitions.reduce((total, partition) => total + (partition[field] ?? 0), 0);
  const isStored = partitions.some((partition) => partition.row_count != null);
  const size = `${format.plural(sum("row_count"), "row")} · ${format.bytes(sum("bytes"))}`;
  const summary = [
    el("span", { class: "name clip", title: name }, name),
    el("span", { class: "partitions" }, dated.length > 0 && line(dated), others.map(chip)),
    el("span", { class: "number small" }, isStored ? size : "read live"),
  ];
  return disclosure(opened, name, "timeline", summary, () => table(COLUMNS, [...dated, ...others]));
}

export function timelineCard(partitions, opened) {
  const tables = [...Map.groupBy(partitions, (partition) => partition.table_name)];
  tables.sort(([, a], [, b]) => b.some(isDated) - a.some(isDated));
  const rows = tables.map((entry) => tableRow(entry, opened));
  const modes = legend(MODES.map((mode) => [mode, mode]));
  return card("Partitions", modes, rows.length > 0 ? rows : empty("Nothing has been loaded yet."));
}
