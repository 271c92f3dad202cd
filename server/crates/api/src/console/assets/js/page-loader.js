// Finds the page of a route. Pages are imported on demand, so the first one opens sooner.

/** @import { PageContext } from "./types.js" */

/** @typedef {(context: PageContext) => HTMLElement} Renderer */

/** @type {Record<string, () => Promise<Renderer>>} */
const SECTION_IMPORTS = {
  "/runs": async () => (await import("./pages/runs.js")).renderRunsPage,
  "/overview": async () => (await import("./pages/overview.js")).renderOverviewPage,
  "/inbox": async () => (await import("./pages/inbox.js")).renderInboxPage,
  "/agents": async () => (await import("./pages/agents.js")).renderAgentsPage,
  "/schedules": async () => (await import("./pages/schedules.js")).renderSchedulesPage,
  "/workers": async () => (await import("./pages/workers.js")).renderWorkersPage,
};

const importRunPage = async () => (await import("./pages/run.js")).renderRunPage;
const importChatPage = async () => (await import("./pages/chat.js")).renderChatPage;

/**
 * Unlike `decodeURIComponent`, this accepts an invalid escape.
 * @param {string} segment
 */
function decodeSegment(segment) {
  return new URLSearchParams(`value=${segment}`).get("value") ?? segment;
}

/**
 * Returns undefined if no page has `path`.
 * @param {string} path
 * @returns {Promise<Renderer | undefined>}
 */
export async function loadRenderer(path) {
  const runId = path.match(/^\/runs\/(.+)$/)?.[1];
  if (runId) return (await importRunPage()).bind(null, decodeSegment(runId));
  const agent = path.match(/^\/agents\/(.+)\/chat$/)?.[1];
  if (agent) return (await importChatPage()).bind(null, decodeSegment(agent));
  return Object.hasOwn(SECTION_IMPORTS, path) ? SECTION_IMPORTS[path]() : undefined;
}

/** Imports every page, so that each opens during an outage, and has this version after an upgrade. */
export function preloadPages() {
  const imports = [...Object.values(SECTION_IMPORTS), importRunPage, importChatPage];
  return Promise.allSettled(imports.map((importPage) => importPage()));
}
