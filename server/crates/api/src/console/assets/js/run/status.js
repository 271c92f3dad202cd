// A run's status, as the server reports it.

import { formatQuantity } from "../format.js";
import { createStatusBadge } from "../ui/widgets.js";

/** @type {Record<string, string | undefined>} */
const PAUSE_LABELS = { budget: "Paused by its budget", import: "Paused by an import" };

/** @param {import("../types.js").Run} run */
export function createRunStatusBadge({ status, paused, pause_reason, failed_items }) {
  if (status === "running" && paused)
    return createStatusBadge("paused", PAUSE_LABELS[pause_reason]);
  if (status === "success" && failed_items > 0) {
    return createStatusBadge("partial", `Success, ${formatQuantity(failed_items, "item")} failed`);
  }
  return createStatusBadge(status);
}
