// How near each rate limit is.

import { callRpc } from "../api.js";
import { formatCount, formatDuration } from "../format.js";
import { h } from "../ui/dom.js";
import { createTableSection } from "../ui/table-section.js";
import { createMeter, createStatusBadge } from "../ui/widgets.js";

/** @import { RateLimit, RateUsage } from "../types.js" */

const HEADINGS = ["Limit", "State", ">Requests", ">Tokens"];
/** Pacing keeps a saturated limit slightly under its value. */
const SATURATED_FRACTION = 0.9;

/** @param {RateLimit} limit */
function getUsedFraction({ requests, tokens }) {
  const fractions = [requests, tokens].map((usage) =>
    usage ? usage.used / usage.limit_per_min : 0,
  );
  return Math.max(...fractions);
}

/** @param {RateLimit} limit */
function renderState(limit) {
  if (limit.paused_ms > 0) {
    return createStatusBadge("failed", `Paused by a 429 for ${formatDuration(limit.paused_ms)}`);
  }
  if (limit.throttled) return createStatusBadge("waiting", "Slowed by a 429");
  return getUsedFraction(limit) >= SATURATED_FRACTION
    ? createStatusBadge("waiting", "At its limit")
    : createStatusBadge("done", "Within its limit");
}

/**
 * @param {RateUsage | undefined} usage
 * @param {string} label
 */
function renderUsage(usage, label) {
  if (!usage) return h("span.muted", "No limit");
  const { used, limit_per_min } = usage;
  const text = `${formatCount(used)} of ${formatCount(limit_per_min)}`;
  return h("span", text, createMeter(used, limit_per_min, label));
}

/** @param {RateLimit} limit */
function renderRow(limit) {
  const { kind, model, tenant } = limit;
  const name = model ? `${limit.name}/${model}` : limit.name;
  const tags = [kind === "model" && !model ? "provider" : kind, tenant && `tenant ${tenant}`];
  return h(
    "tr",
    { "data-id": `${kind} ${name} ${tenant}` },
    h("td.name", name, ...tags.map((tag) => tag && h("span.tag", tag))),
    h("td", renderState(limit)),
    h("td.number", renderUsage(limit.requests, `Requests to ${name}`)),
    h("td.number", renderUsage(limit.tokens, `Tokens of ${name}`)),
  );
}

export function createRateLimitSection() {
  const emptyText = "No rate limit is configured, and no provider has answered 429 recently.";
  const { element, showRows } = createTableSection("Rate limits", HEADINGS, emptyText);
  element.prepend(
    h("header", h("h2", "Rate limits"), h("span.muted", "Use in the last minute, by all tenants")),
  );

  /** @param {AbortSignal} signal */
  async function load(signal) {
    const { limits } = await callRpc("ListRateLimits", {}, signal);
    showRows(limits.map(renderRow));
  }
  return { element, load };
}
