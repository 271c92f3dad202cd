// The filters of the run list. Their values are kept in the route's query.

import { callRpc } from "../api.js";
import { toSentenceCase } from "../format.js";
import { h } from "../ui/dom.js";
import { createSelect } from "../ui/widgets.js";

/** @import { PageContext, RunFilter } from "../types.js" */

const STATUSES = [
  "running",
  "paused",
  "paused_by_budget",
  "success",
  "failed",
  "cancelled",
  "timeout",
  "budget_exceeded",
  "no_solution",
  "invalid_input",
  "blocked",
];
const PERIODS = [
  ["", "Any time"],
  ["1", "Last hour"],
  ["24", "Last 24 hours"],
  ["168", "Last 7 days"],
  ["720", "Last 30 days"],
  ["range", "Between…"],
];
/** A comma separates two labels only before a key, so that a value may contain one. */
const LABEL_SEPARATOR = /,\s*(?=[\w.-]+=)/;

/** @param {string} text Such as `order=A1, batch=january`. */
function parseLabels(text) {
  const pairs = text ? text.split(LABEL_SEPARATOR) : [];
  return Object.fromEntries(
    pairs.map((pair) => {
      const [, key, value] = /^([^=]+)=(.*)$/s.exec(pair) ?? [];
      if (key === undefined) throw new Error(`The label “${pair}” must have the form key=value`);
      return [key, value];
    }),
  );
}

/**
 * Converts the form's `values` to a request's filter. It throws if a label is invalid.
 * @param {Record<string, string>} values
 * @returns {RunFilter}
 */
export function buildRunFilter(values) {
  const { status, agent, user, label, error, hours, since, until, children } = values;
  const periodStart = Number(hours) > 0 && new Date(Date.now() - Number(hours) * 3_600_000);
  return {
    status,
    agent,
    user,
    labels: parseLabels(label),
    error_type: error,
    since: periodStart ? periodStart.toISOString() : since || undefined,
    until: until || undefined,
    roots_only: !children,
  };
}

/**
 * Returns `time` as the value of a `datetime-local` input, or "" if it is invalid.
 * @param {string | null} time
 */
function convertToLocalTime(time) {
  const date = new Date(time || NaN);
  const localDate = new Date(date.getTime() - date.getTimezoneOffset() * 60_000);
  return localDate.toJSON()?.slice(0, 16) ?? "";
}

/**
 * @param {string} name
 * @param {string} label
 * @param {import("../ui/dom.js").Attributes} [attributes]
 */
function createTextInput(name, label, attributes) {
  const defaults = { name, placeholder: label, "aria-label": label, autocomplete: "off" };
  return h("input", defaults, attributes);
}

/**
 * @param {PageContext} context
 * @param {() => void} onChange
 */
export function createFilterForm({ caller, query, signal }, onChange) {
  const periodSelect = createSelect("hours", "Started", PERIODS);
  const controls = [
    createSelect("status", "Status", [
      ["", "Any status"],
      ...STATUSES.map((name) => [name, toSentenceCase(name)]),
    ]),
    createTextInput("agent", "Agent", { list: "agents", "data-key": "/" }),
    createTextInput("user", "User", { hidden: caller.user !== "" }),
    createTextInput("label", "Labels", { placeholder: "label=value" }),
    createTextInput("error", "Error type"),
    periodSelect,
  ];
  const [since, until] = ["since", "until"].map((name) =>
    h("input", { name, type: "datetime-local" }),
  );
  const range = h("div.time-range", h("label", "From", since), h("label", "Before", until));
  const children = h("input", { type: "checkbox" });
  for (const control of controls) control.value = query.get(control.name) ?? "";
  for (const input of [since, until]) input.value = convertToLocalTime(query.get(input.name));
  if (since.value || until.value) periodSelect.value = "range";
  children.checked = query.has("children");

  /** @returns {Record<string, string>} */
  function getValues() {
    const readTime = (/** @type {HTMLInputElement} */ { value }) =>
      (periodSelect.value === "range" && new Date(value).toJSON()) || "";
    return {
      ...Object.fromEntries(controls.map(({ name, value }) => [name, value.trim()])),
      since: readTime(since),
      until: readTime(until),
      children: children.checked ? "1" : "",
    };
  }

  let appliedValues = JSON.stringify(getValues());
  function applyChange() {
    range.hidden = periodSelect.value !== "range";
    const previousValues = appliedValues;
    appliedValues = JSON.stringify(getValues());
    if (appliedValues !== previousValues) onChange();
  }
  const agents = h("datalist", { id: "agents" });
  const element = h(
    "form.filters.run-filters",
    {
      id: "filters",
      role: "search",
      onchange: applyChange,
      onreset: () => setTimeout(applyChange),
      onsubmit: (event) => event.preventDefault(),
    },
    ...controls,
    range,
    h("label.check", children, "Include children and turns"),
    agents,
  );
  applyChange();
  callRpc("ListAgents", {}, signal).then(
    ({ names }) => agents.append(...names.map((value) => h("option", { value }))),
    () => agents.remove(),
  );
  return { element, getValues };
}
