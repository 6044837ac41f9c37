// Numbers and times as people read them.

export const NONE = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const distance = new Intl.RelativeTimeFormat("en");
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
const SPANS = { day: 86400, hour: 3600, minute: 60 };

export const count = (value) => (value == null ? NONE : whole.format(value));

export const compact = (value) => short.format(value);

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const dateTime = (instant) => calendar.format(new Date(instant));

export function bytes(value) {
  if (value == null) return NONE;
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  const scaled = value / 1000 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 100 ? 1 : 0)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const both = (large, unit, small, smallUnit) =>
    `${Math.floor(large)} ${unit}` + (small >= 1 ? ` ${Math.floor(small)} ${smallUnit}` : "");
  if (seconds < SPANS.hour) return both(seconds / 60, "min", seconds % 60, "s");
  return both(seconds / SPANS.hour, "h", (seconds % SPANS.hour) / 60, "min");
}

export function relative(instant) {
  const seconds = (Date.parse(instant) - Date.now()) / 1000;
  for (const [unit, span] of Object.entries(SPANS)) {
    if (Math.abs(seconds) >= span) return distance.format(Math.trunc(seconds / span), unit);
  }
  // The server's clock may be a little ahead of the browser's.
  return seconds > 5 ? "within a minute" : "just now";
}

export const shorten = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
