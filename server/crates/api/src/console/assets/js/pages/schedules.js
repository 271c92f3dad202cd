// The schedules, which can be paused, resumed and triggered.

import { callRpc, fetchAllPages } from "../api.js";
import { formatDuration, formatQuantity, formatTimestamp } from "../format.js";
import { generateId } from "../ids.js";
import { buildHref, buildRunHref } from "../routes.js";
import { Action } from "../ui/action.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { createPollingView } from "../ui/notices.js";
import { createTableSection } from "../ui/table-section.js";
import {
  createPageHeading,
  createRelativeTime,
  createRunLink,
  createStatusBadge,
} from "../ui/widgets.js";

/** @import { PageContext, Schedule } from "../types.js" */

const HEADINGS = ["Schedule", "Agent", "Fires", "State", "Next", "Last run", ">Actions"];

/**
 * @param {Schedule} schedule
 * @param {Action} result
 */
function openTriggerDialog({ name, settings }, result) {
  // A retry after a lost response must not start a second run.
  const run_id = generateId();
  openDialog(`Trigger ${name}`, [h("p", `A run of ${settings.agent} starts now.`)], {
    label: "Start the run",
    result,
    submit: async () => {
      const { run } = await callRpc("TriggerSchedule", { name, run_id });
      return h("span", `${name} started the run `, createRunLink(run.run_id), ".");
    },
  });
}

/** @param {Schedule} schedule */
function renderStateCell({ paused, error, queued_ticks, skipped_ticks }) {
  const [state, label] = paused
    ? ["idle", "Paused"]
    : error
      ? ["failed", "Failing"]
      : ["success", "Active"];
  return h(
    "td.wrapping",
    createStatusBadge(state, label),
    queued_ticks > 0 && h("span.muted", ` ${formatQuantity(queued_ticks, "tick")} queued`),
    skipped_ticks > 0 && h("span.muted", ` ${formatQuantity(skipped_ticks, "tick")} skipped`),
    error && h("div.error", error),
  );
}

/**
 * @param {Schedule} schedule
 * @param {Action} action
 */
function renderScheduleRow(schedule, action) {
  const { name, settings, paused, next_fire_at, last_fired_at, last_run_id } = schedule;
  const togglePause = async () => {
    const response = await callRpc(paused ? "ResumeSchedule" : "PauseSchedule", { name });
    return `${name} is ${response.schedule.paused ? "paused" : "active"}.`;
  };
  const toggleLabel = paused ? "Resume" : "Pause";
  const runsHref = buildHref("/runs", { label: `schedule=${name}` });
  return h(
    "tr",
    { "data-id": name },
    h("td.name", h("a", { href: runsHref, "data-row": true }, name)),
    h("td", settings.agent),
    settings.cron
      ? h("td", h("code", settings.cron), h("span.muted", ` ${settings.timezone || "UTC"}`))
      : h("td", `every ${formatDuration(settings.every_ms)}`),
    renderStateCell(schedule),
    h("td.muted", next_fire_at ? formatTimestamp(next_fire_at) : "–"),
    last_fired_at
      ? h("td", h("a.link", { href: buildRunHref(last_run_id) }, createRelativeTime(last_fired_at)))
      : h("td.muted", "–"),
    h(
      "td",
      h(
        "div.actions",
        action.createButton("button.small", toggleLabel, togglePause),
        h("button.small", { onclick: () => openTriggerDialog(schedule, action) }, "Trigger"),
      ),
    ),
  );
}

/** @param {PageContext} context */
export function renderSchedulesPage({ signal }) {
  const action = new Action();
  const emptyText = "No schedules yet. Add one under schedules in runlog.yaml.";
  const table = createTableSection("Schedules", HEADINGS, emptyText);
  const loadSchedules = async () => {
    const pages = await fetchAllPages("ListSchedules", {}, signal);
    const schedules = pages.flatMap((page) => page.schedules);
    table.showRows(schedules.map((schedule) => renderScheduleRow(schedule, action)));
  };
  return h(
    "div.page",
    createPageHeading("Schedules"),
    createPollingView(table.element, signal, loadSchedules),
    action.element,
  );
}
