// Workers, tools, groups and their backlogs.

import { fetchAllPages, callRpc } from "../api.js";
import { formatCount, formatDuration, formatQuantity } from "../format.js";
import { buildHref } from "../routes.js";
import { Action } from "../ui/action.js";
import { h } from "../ui/dom.js";
import { createPollingView } from "../ui/notices.js";
import { createTableSection } from "../ui/table-section.js";
import { createMeter, createPageHeading, createStatusBadge } from "../ui/widgets.js";

/** @import { ConnectedWorker, Group, Queue, PageContext } from "../types.js" */

/** The server stops counting a backlog at this size. */
const MAX_BACKLOG_COUNT = 1000;
const MAX_VISIBLE_QUEUES = 6;
const BACKLOG_HEADINGS = ["Served by", ">Waiting", ">Oldest"];

/** @param {ConnectedWorker} worker */
function renderWorkerRow({
  worker_id,
  name,
  shared,
  built_in,
  capacity,
  leases,
  accepting,
  queues,
  server_id,
}) {
  const hiddenQueues = queues.slice(MAX_VISIBLE_QUEUES);
  return h(
    "tr",
    { "data-id": `${shared} ${worker_id}` },
    h(
      "td.name",
      { title: worker_id },
      name,
      shared && h("span.tag", built_in ? "built in" : "pool"),
    ),
    h("td.mono.muted", { title: server_id }, server_id.slice(0, 8)),
    h(
      "td",
      accepting
        ? createStatusBadge("success", "Ready")
        : createStatusBadge("waiting", "Not taking tasks"),
    ),
    h(
      "td.wide",
      ...queues.slice(0, MAX_VISIBLE_QUEUES).map((queue) => h("span.tag.mono", queue)),
      hiddenQueues.length > 0 &&
        h(
          "span.muted",
          { title: hiddenQueues.join("\n") },
          `and ${formatCount(hiddenQueues.length)} more`,
        ),
    ),
    h(
      "td.number",
      `${formatCount(leases)} of ${formatCount(capacity)}`,
      createMeter(leases, capacity, "Load"),
    ),
  );
}

/** @param {Queue | undefined} queue */
function renderBacklogCells(queue) {
  const { workers = 0, waiting = 0, oldest_wait_ms = 0, built_in } = queue ?? {};
  const servedBy = built_in ? "The server" : formatQuantity(workers, "worker");
  return [
    h(
      "td",
      workers > 0
        ? createStatusBadge("success", servedBy)
        : createStatusBadge(waiting > 0 ? "failed" : "idle", "No worker"),
    ),
    h(
      waiting > 0 ? "td.number" : "td.number.muted",
      `${formatCount(waiting)}${waiting >= MAX_BACKLOG_COUNT ? "+" : ""}`,
    ),
    h("td.number.muted", waiting > 0 ? formatDuration(oldest_wait_ms) : "–"),
  ];
}

/** @param {Queue} queue */
function renderToolRow(queue) {
  const { name, tool } = queue;
  return h(
    "tr",
    { "data-id": `${queue.built_in} ${name}` },
    h("td.name.mono", name),
    h("td.wide.muted", { title: tool?.description }, tool?.description),
    h(
      "td",
      tool && h("span.tag", tool.at_least_once ? "at least once" : "at most once"),
      tool?.requires_approval && h("span.tag", "needs approval"),
      tool?.approval_condition
        ? h("span.tag", { title: tool.approval_condition }, "may need approval")
        : null,
    ),
    h("td.number.muted", tool && formatDuration(tool.timeout_ms)),
    ...renderBacklogCells(queue),
  );
}

/** @param {Queue} queue */
function renderQueueRow(queue) {
  const { name, kind, built_in } = queue;
  const cells = [h("td.name.mono", name), h("td.wide.muted", kind === "model" ? "provider" : kind)];
  return h(
    "tr",
    { "data-id": `${built_in} ${kind} ${name}` },
    ...cells,
    ...renderBacklogCells(queue),
  );
}

/**
 * @param {Group} group
 * @param {Action} action
 */
function renderParkedCell({ name, parked }, action) {
  if (parked === 0) return h("td.number.muted", 0);
  const retryAll = async () => {
    const { retried } = await callRpc("RetryParked", { group: name });
    return `Queued ${formatQuantity(retried, "event")} of ${name} again.`;
  };
  const href = buildHref("/inbox", { kind: "parked" });
  const link = h("a.link", { href, "data-row": true }, `Review ${formatCount(parked)}`);
  return h(
    "td",
    h("div.actions", link, action.createButton("button.small", "Retry all", retryAll)),
  );
}

/**
 * @param {Group} group
 * @param {Queue | undefined} queue
 * @param {Action} action
 */
function renderGroupRow(group, queue, action) {
  const { name, types, backlog } = group;
  const [servedBy, , oldest] = renderBacklogCells(queue);
  return h(
    "tr",
    { "data-id": name },
    h("td.name.mono", name),
    h("td.wide", ...types.map((type) => h("span.tag.mono", type))),
    renderParkedCell(group, action),
    servedBy,
    h(backlog > 0 ? "td.number" : "td.number.muted", formatCount(backlog)),
    oldest,
  );
}

/**
 * @param {string} title
 * @param {string[]} headings
 * @param {string} description The text of the empty state.
 */
function createSection(title, headings, description) {
  const [section, note] = [createTableSection(title, headings, description), h("span.muted")];
  section.element.prepend(h("header", h("h2", title), note));
  return { ...section, note };
}

/** @param {PageContext} context */
export function renderWorkersPage({ signal }) {
  const action = new Action();
  const workers = createSection(
    "Connected workers",
    ["Worker", "Server", "State", "Serves", ">Tasks"],
    "No worker is connected. One appears here when it calls Work.",
  );
  const tools = createSection(
    "Tools",
    ["Tool", "Description", "Settings", ">Timeout", ...BACKLOG_HEADINGS],
    "No tools yet. Add one under tools or mcp in runlog.yaml, or start a worker that serves one.",
  );
  const groups = createSection(
    "Groups",
    ["Group", "Events", ">Parked", ...BACKLOG_HEADINGS],
    "No consumer groups yet. A worker creates one by declaring it.",
  );
  const others = createSection(
    "Providers, validators, guards and memory",
    ["Name", "Kind", ...BACKLOG_HEADINGS],
    "None yet. Add a provider in runlog.yaml.",
  );
  const loadQueues = async () => {
    const [workerPages, queuePages, { groups: allGroups }] = await Promise.all([
      fetchAllPages("ListWorkers", {}, signal),
      fetchAllPages("ListQueues", {}, signal),
      callRpc("ListGroups", {}, signal),
    ]);
    const queues = queuePages
      .flatMap((page) => page.queues)
      .sort((a, b) => a.name.localeCompare(b.name));
    const findGroupQueue = (/** @type {Group} */ group) =>
      queues.find(({ kind, name }) => kind === "group" && name === group.name);
    workers.showRows(workerPages.flatMap((page) => page.workers).map(renderWorkerRow));
    workers.note.textContent = workerPages[0].partial
      ? "Incomplete: a server of the cluster has not reported its workers."
      : "";
    tools.showRows(queues.filter(({ kind }) => kind === "tool").map(renderToolRow));
    groups.showRows(allGroups.map((group) => renderGroupRow(group, findGroupQueue(group), action)));
    others.showRows(
      queues.filter(({ kind }) => kind !== "tool" && kind !== "group").map(renderQueueRow),
    );
  };
  const sections = [workers, tools, groups, others].map(({ element }) => element);
  return h(
    "div.page",
    createPageHeading("Workers"),
    createPollingView(h("div", ...sections), signal, loadQueues),
    action.element,
  );
}
