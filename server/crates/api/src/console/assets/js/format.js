// Formats numbers, times and JSON for display.

const INTEGER_FORMAT = new Intl.NumberFormat("en");
const [CURRENCY_FORMAT, PRECISE_CURRENCY_FORMAT] = [2, 4].map(
  (minimumFractionDigits) =>
    new Intl.NumberFormat("en", { style: "currency", currency: "USD", minimumFractionDigits }),
);
const TIMESTAMP_FORMAT = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "medium",
});
/** Matches the start of every JSON number that a double may not represent. */
const LONG_NUMBER = /(?:^|[\s:,[])-?(?:[\d.]{16}|[\d.]{1,15}[eE][+-]?\d{3})/;
/** Zero-width characters and bidirectional control characters. */
const INVISIBLE_CHARACTERS = /[\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]/g;

/** @param {number} n */
export function formatCount(n) {
  return INTEGER_FORMAT.format(n);
}

/**
 * @param {number} n
 * @param {string} noun
 */
export function formatQuantity(n, noun) {
  return `${formatCount(n)} ${noun}${n === 1 ? "" : "s"}`;
}

/** @param {number} dollars */
export function formatMoney(dollars) {
  if (dollars >= 1 || dollars === Number(dollars.toFixed(2)))
    return CURRENCY_FORMAT.format(dollars);
  return dollars < 0.0001 ? "<$0.0001" : PRECISE_CURRENCY_FORMAT.format(dollars);
}

/** @param {number} ms */
export function formatDuration(ms) {
  if (ms < 999.5) return `${Math.max(0, Math.round(ms))} ms`;
  if (ms < 59_950) return `${(ms / 1000).toFixed(1)} s`;
  const s = Math.round(ms / 1000);
  const [m, h, d] = [60, 3600, 86_400].map((unit) => Math.floor(s / unit));
  const text =
    d > 0 ? `${d} d ${h % 24} h` : h > 0 ? `${h} h ${m % 60} min` : `${m} min ${s % 60} s`;
  return text.replace(/ 0 \w+$/, "");
}

/** @param {import("./types.js").Run} run */
export function getRunDurationMs({ started_at, ended_at }) {
  return (ended_at ? Date.parse(ended_at) : Date.now()) - Date.parse(started_at);
}

/** @param {string} time */
export function formatTimestamp(time) {
  return TIMESTAMP_FORMAT.format(new Date(time));
}

/** @param {string} time */
export function formatRelativeTime(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440
    ? `${Math.floor(minutes / 60)} h ago`
    : `${Math.floor(minutes / 1440)} d ago`;
}

/** @param {string} name A name such as `budget_exceeded`. */
export function toSentenceCase(name) {
  return name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
}

/** @param {string} number */
function getSignificantDigits(number) {
  const digits = number.replace(/[eE].*|[-.]/g, "");
  return digits.match(/[1-9](?:.*[1-9])?/)?.[0] ?? "";
}

/**
 * Parses JSON. A number that a double would change becomes a `JSON.rawJSON`, with all its digits.
 * @param {string} text
 */
export function parseLosslessJson(text) {
  // A reviver makes parsing several times slower.
  if (!LONG_NUMBER.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && getSignificantDigits(source) !== getSignificantDigits(`${value}`)
      ? JSON.rawJSON(source)
      : value,
  );
}

/**
 * Formats `value` as JSON, on one line if it is short and otherwise indented.
 * @param {unknown} value
 */
export function formatJson(value) {
  const indented = JSON.stringify(value ?? null, null, 2);
  const line = indented.length < 200 ? indented.replace(/\n */g, " ") : indented;
  const escapeCharacter = (/** @type {string} */ c) =>
    `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return (line.length <= 72 ? line : indented).replace(INVISIBLE_CHARACTERS, escapeCharacter);
}

/**
 * Returns a string unchanged, and formats any other `value` as JSON.
 * @param {unknown} value
 */
export function formatValue(value) {
  return typeof value === "string" ? value : formatJson(value);
}
