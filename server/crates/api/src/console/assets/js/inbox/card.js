// One item of the inbox.

import { formatDuration, formatTimestamp } from "../format.js";
import { h, reconcileChildren } from "../ui/dom.js";
import { createIcon } from "../ui/icons.js";
import {
  createExpandableText,
  createRelativeTime,
  createRunLink,
  createStatusBadge,
} from "../ui/widgets.js";
import { renderCardContent } from "./contents.js";

/** @import { Caller, InboxItem } from "../types.js" */

export const KINDS = /** @type {const} */ ({
  approval: { label: "Approval", icon: "approval", timeLabel: "Requested" },
  question: { label: "Question", icon: "user", timeLabel: "Asked" },
  unresolved: { label: "Unknown outcome", icon: "alert", timeLabel: "Requested" },
  budget: { label: "Exhausted budget", icon: "wait", timeLabel: "Run started" },
  parked: { label: "Parked event", icon: "note", timeLabel: "Parked" },
});

/** @param {string | undefined} time */
function describeExpiry(time) {
  if (!time) return "never";
  const remainingMs = Date.parse(time) - Date.now();
  return formatTimestamp(time) + (remainingMs > 0 ? `, in ${formatDuration(remainingMs)}` : "");
}

/**
 * @param {Caller} caller
 * @param {InboxItem} item
 */
export function createCard(caller, item) {
  const { label, icon, timeLabel } = KINDS[item.kind];
  const { title, properties, body, controls } = renderCardContent(caller, item);
  const [age, expiry, outcomeLine] = [
    h("span"),
    h("span"),
    h("div.outcome-line", { role: "status" }),
  ];
  const canExpire = item.kind === "approval" || item.kind === "question";
  /** @type {typeof properties} */
  const allProperties = [
    ["Agent", item.agent],
    ["User", item.user || h("span.muted", "none")],
    [
      "Run",
      caller.scopes.includes("read") ? createRunLink(item.run_id) : h("span.mono", item.run_id),
    ],
    ...properties,
  ];
  if (canExpire) allProperties.push(["Expires", expiry]);
  const element = h(
    "article.card.inbox-card",
    { tabindex: -1, "data-row": true, "aria-label": `${label} in ${item.run_id}` },
    h(
      "header",
      createIcon(icon),
      h("h2", label, title && " ", title && h("span.mono", title)),
      item.time && h("span.muted", `${timeLabel} `, age),
    ),
    h("dl", ...allProperties.map(([name, value]) => h("div", h("dt", name), h("dd", value)))),
    body,
    h("footer", outcomeLine, controls),
  );

  const updateTimes = () => {
    if (item.time) reconcileChildren(age, [createRelativeTime(item.time)]);
    if (canExpire) expiry.textContent = describeExpiry(item.expires_at);
  };
  /** @param {import("./outcomes.js").Outcome} outcome */
  const showOutcome = ({ state, label, detail, time }) => {
    if (controls.contains(document.activeElement)) element.focus({ preventScroll: true });
    element.dataset.settled = "";
    if (canExpire && item.expires_at) expiry.textContent = formatTimestamp(item.expires_at);
    outcomeLine.append(createStatusBadge(state, label));
    if (time) outcomeLine.append(h("time.muted", { datetime: time }, formatTimestamp(time)));
    if (detail) outcomeLine.append(createExpandableText("div.prose", detail));
  };
  updateTimes();
  return { item, element, updateTimes, showOutcome };
}
