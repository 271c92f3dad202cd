// Components that several pages use.

import { readPayload } from "../api.js";
import {
  formatRelativeTime,
  formatCount,
  formatJson,
  formatTimestamp,
  toSentenceCase,
} from "../format.js";
import { buildRunHref } from "../routes.js";
import { Action } from "./action.js";
import { h } from "./dom.js";

/** @import { Attributes, Child } from "./dom.js" */

const PREVIEW_CHARACTERS = 1500;
/** For text that the user should see completely, such as the arguments of a call to approve. */
export const LONG_PREVIEW_CHARACTERS = 20_000;
const PREVIEW_LINES = /^(?:[^\n]*\n){0,13}[^\n]*/;
/** Inserting more text than this at once blocks the browser's main thread. */
const CHUNK_CHARACTERS = 200_000;

/** @type {Record<string, string>} */
const TONES = {
  running: "active",
  requested: "active",
  queued: "active",
  current: "active",
  visited: "success",
  success: "success",
  done: "success",
  granted: "success",
  waiting: "warn",
  paused: "warn",
  backoff: "warn",
  parked: "warn",
  partial: "warn",
  outcome_unknown: "warn",
  no_solution: "warn",
  blocked: "warn",
  timeout: "warn",
  budget_exceeded: "warn",
  failed: "danger",
  invalid_input: "danger",
  denied: "danger",
  rejected: "danger",
  lost: "danger",
};

/**
 * The colour of a run's status, or of the state of a call or a node.
 * @param {string} state
 */
export function getTone(state) {
  return Object.hasOwn(TONES, state) ? TONES[state] : "idle";
}

/**
 * @param {string} state
 * @param {string} [label]
 */
export function createStatusBadge(state, label = toSentenceCase(state)) {
  return h("span.status", { "data-tone": getTone(state) }, label);
}

/**
 * @param {string} id
 * @param {Attributes} [attributes]
 */
export function createRunLink(id, attributes) {
  return h("a.mono", { href: buildRunHref(id), ...attributes }, id);
}

/** @param {string} time */
export function createRelativeTime(time) {
  return h("time", { datetime: time, title: formatTimestamp(time) }, formatRelativeTime(time));
}

/**
 * Creates a meter that shows `used` as a percentage of `limit`.
 * @param {number} used
 * @param {number} limit
 * @param {string} label
 */
export function createMeter(used, limit, label) {
  const percent = Math.min(100, Math.round((100 * used) / limit)) || 0;
  const tone = percent >= 100 ? "danger" : percent >= 80 ? "warn" : "active";
  const ariaAttributes = { role: "meter", "aria-label": label, "aria-valuenow": percent };
  return h("span.meter", { ...ariaAttributes, "data-tone": tone, "--used": `${percent}%` });
}

/**
 * Shows the start of `text`, with a button that shows more.
 * @param {"pre" | "div.prose"} selector
 * @param {string} text
 * @param {number} [initialLength] In characters.
 */
export function createExpandableText(selector, text, initialLength) {
  const start = text.slice(0, PREVIEW_CHARACTERS);
  let end =
    initialLength ??
    (selector === "pre" ? (start.match(PREVIEW_LINES)?.[0] ?? start) : start).length;
  const block = h(selector, text.slice(0, end));
  if (end >= text.length) return block;
  const formatLabel = () => `Show more (${formatCount(text.length - end)} characters)`;
  const onclick = () => {
    more.before(text.slice(end, (end += CHUNK_CHARACTERS)));
    if (end >= text.length) more.remove();
    else more.textContent = formatLabel();
  };
  const more = h("button.more", { onclick }, formatLabel());
  block.append(more);
  return block;
}

/** @param {unknown} value */
export function createJsonBlock(value) {
  return createExpandableText("pre", formatJson(value), LONG_PREVIEW_CHARACTERS);
}

/**
 * Creates a placeholder that loads, on request, event data that was too large to be sent inline.
 * @param {{run_id: string, seq: number}} event
 * @param {(data: any) => Node} renderData
 */
export function createPayloadLoader({ run_id, seq }, renderData) {
  const action = new Action();
  const loadData = async () => loader.replaceWith(renderData(await readPayload(run_id, seq)));
  const button = action.createButton("button", "Load it", loadData);
  /** @type {HTMLElement} */
  const loader = h("div.claim", "This is over 1 MiB.", button, action.element);
  return loader;
}

/**
 * Creates a table. A heading that begins with `>` marks a numeric column.
 * @param {string} label
 * @param {string[]} headings
 * @param {HTMLElement} body
 */
export function createTable(label, headings, body) {
  const cells = headings.map((text) =>
    h(text[0] === ">" ? "th.number" : "th", text.replace(">", "")),
  );
  return h(
    "div.card.scrollable",
    { tabindex: 0, role: "group", "aria-label": label },
    h("table", { "aria-label": label }, h("thead", h("tr", ...cells)), body),
  );
}

/**
 * @param {string} name
 * @param {string} label
 * @param {string[][]} options Each a value and its label.
 */
export function createSelect(name, label, options) {
  return h(
    "select",
    { name, "aria-label": label },
    ...options.map(([value, text]) => h("option", { value }, text)),
  );
}

/**
 * Creates the page's heading, and sets the document title.
 * @param {string} title
 * @param {...Child} more
 */
export function createPageHeading(title, ...more) {
  document.title = `${title} · runlog`;
  return h("div.heading", h("h1", title), ...more);
}

/**
 * Returns the attributes that disable a button if `caller` lacks `scope`.
 * @param {import("../types.js").Caller} caller
 * @param {string} scope
 * @returns {Attributes}
 */
export function getScopeAttributes(caller, scope) {
  return caller.scopes.includes(scope)
    ? {}
    : { disabled: true, title: `This needs the scope “${scope}”.` };
}
