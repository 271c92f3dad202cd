// The stored agents, which can be tried, paused and resumed.

import { callRpc, fetchAllPages } from "../api.js";
import { formatCount, parseLosslessJson } from "../format.js";
import { generateId } from "../ids.js";
import { buildHref } from "../routes.js";
import { requestRefresh } from "../schedule.js";
import { Action } from "../ui/action.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { createPollingView, createUnknownValue } from "../ui/notices.js";
import { createTableSection } from "../ui/table-section.js";
import {
  createJsonBlock,
  createPageHeading,
  createStatusBadge,
  getScopeAttributes,
} from "../ui/widgets.js";

/** @import { Caller, PageContext } from "../types.js" */

/** @typedef {{name: string, definition: any, isPaused: boolean | undefined}} AgentRow */

const HEADINGS = ["Agent", "Description", "Algorithm", "Model", "State", ">Actions"];
/** Each row costs one request. */
const PAGE_SIZE = 25;
const POLL_INTERVAL_MS = 10_000;

/**
 * @param {string} name
 * @param {AbortSignal} [signal]
 */
async function fetchDefinition(name, signal) {
  return parseLosslessJson((await callRpc("GetAgent", { name }, signal)).agent.definition);
}

/**
 * @param {AgentRow} agent
 * @param {Action} result
 */
function openPauseDialog({ name, isPaused }, result) {
  const [verb, description] = isPaused
    ? ["Resume", "All of its paused runs continue, and new runs start normally."]
    : ["Pause", "Its open runs start no more calls, and new runs start paused."];
  const request = {
    operation_id: generateId(),
    action: verb.toLowerCase(),
    filter: { agent: name },
  };
  openDialog(`${verb} ${name}?`, [h("p", description)], {
    label: `${verb} the agent`,
    result,
    submit: async () => {
      await callRpc("StartBulkOperation", request);
      return `${name} is ${verb.toLowerCase()}d. Its open runs follow in the background.`;
    },
  });
}

/** @param {string} name */
async function openDefinitionDialog(name) {
  openDialog(`Definition of ${name}`, [createJsonBlock(await fetchDefinition(name))]);
}

/**
 * @param {Caller} caller
 * @param {AgentRow} agent
 * @param {Action} action
 */
function renderAgentRow(caller, agent, action) {
  const { name, definition, isPaused } = agent;
  const { description, algorithm = "tool_loop", model } = definition;
  const stateBadge = isPaused
    ? createStatusBadge("waiting", "Paused")
    : createStatusBadge("success", "Active");
  return h(
    "tr",
    { "data-id": name },
    h("td.name", h("a", { href: buildHref("/runs", { agent: name }), "data-row": true }, name)),
    h("td.wide.muted", { title: description }, description),
    h("td", String(algorithm)),
    h("td.mono", model && String(model)),
    h("td", isPaused === undefined ? createUnknownValue() : stateBadge),
    h(
      "td",
      h(
        "div.actions",
        h("a.link", { href: `#/agents/${encodeURIComponent(name)}/chat` }, "Chat"),
        action.createButton("button.small", "Definition", () => openDefinitionDialog(name)),
        h(
          "button.small",
          { onclick: () => openPauseDialog(agent, action), ...getScopeAttributes(caller, "admin") },
          isPaused ? "Resume" : "Pause",
        ),
      ),
    ),
  );
}

/** @param {PageContext} context */
export function renderAgentsPage({ caller, signal }) {
  const action = new Action();
  const emptyText = "No agents. List agent files under agents in runlog.yaml, or call PutAgent.";
  const table = createTableSection("Agents", HEADINGS, emptyText);
  const filter = h("input", {
    type: "search",
    placeholder: "Name",
    "aria-label": "Name",
    "data-key": "/",
    oninput: requestRefresh,
  });
  let rowLimit = PAGE_SIZE;
  const showMore = () => {
    rowLimit += PAGE_SIZE;
    requestRefresh();
  };
  const summary = h("span.muted");
  const moreButton = h("button", { onclick: showMore }, "Show more");
  const pager = h("div.pager", summary, h("div.actions", moreButton));

  const loadAgents = async () => {
    const [pages, operations] = await Promise.all([
      fetchAllPages("ListAgents", {}, signal),
      caller.scopes.includes("admin") ? callRpc("ListBulkOperations", {}, signal) : undefined,
    ]);
    const allNames = pages.flatMap((page) => page.names);
    const names = allNames.filter((name) => name.includes(filter.value.trim()));
    const rows = names.slice(0, rowLimit).map(async (name) => {
      const definition = await fetchDefinition(name, signal);
      const isPaused = operations?.paused_agents.includes(name);
      return renderAgentRow(caller, { name, definition, isPaused }, action);
    });
    table.showRows(await Promise.all(rows));
    pager.hidden = rows.length === allNames.length;
    moreButton.hidden = rows.length === names.length;
    summary.textContent = `Showing ${formatCount(rows.length)} of ${formatCount(allNames.length)}.`;
  };
  return h(
    "div.page",
    createPageHeading("Agents", h("div.filters", filter)),
    createPollingView(h("div", table.element, pager), signal, loadAgents, POLL_INTERVAL_MS),
    action.element,
  );
}
