// The page of one run. Its status comes from GetRun, and the rest from its event stream.

import { callRpc, followStream, isTransient } from "../api.js";
import { formatCount } from "../format.js";
import { openForkDialog } from "../run/actions.js";
import { createRunControls } from "../run/controls.js";
import { createConversation } from "../run/conversation.js";
import { createEventList } from "../run/events.js";
import { createGraphView } from "../run/graph.js";
import { createInspector } from "../run/inspector.js";
import { RunLog } from "../run/log.js";
import { createMapItemList } from "../run/map-items.js";
import { createRunStatusBadge } from "../run/status.js";
import { renderMetadata, renderUsage, renderWaits } from "../run/summary.js";
import { createTabs } from "../run/tabs.js";
import { createWaterfall } from "../run/waterfall.js";
import { pollServer, runPeriodically, throttle } from "../schedule.js";
import { h, reconcileChildren } from "../ui/dom.js";
import { createErrorState, createStaleNotice } from "../ui/notices.js";
import { createPageHeading } from "../ui/widgets.js";

/** @import { Responses, Run, PageContext } from "../types.js" */

const RENDER_INTERVAL_MS = 40;
const MIN_REFRESH_INTERVAL_MS = 300;
/** A pause of an ancestor, a lease and whatever follows the run's end do not reach the stream. */
const POLL_INTERVAL_MS = 2000;
const CLOCK_INTERVAL_MS = 250;
const GRAPH_ALGORITHMS = ["workflow", "plan_and_execute", "fsm"];

/**
 * @param {any} agent The run's agent definition, unless it has been erased.
 * @returns {string[]}
 */
function listMapNodeIds(agent) {
  /** @type {{id: string, over?: unknown}[]} */
  const nodes = agent?.algorithm === "workflow" ? agent.nodes : [];
  return nodes.filter(({ over }) => over).map(({ id }) => id);
}

/**
 * Creates the conversation and the tabs.
 * @param {RunLog} log
 * @param {() => Run} getRun
 * @param {any} agent
 * @param {PageContext} context
 */
function createPanes(log, getRun, agent, { caller, query }) {
  /** @type {import("../run/items.js").RunContext} */
  const context = {
    caller,
    inspect: (title, events) => inspector.show(title, events),
    fork: (event) => openForkDialog(caller, getRun(), log, log.findForkSeq(event)),
    showMapItems: (nodeId) => {
      itemList.selectNode(nodeId);
      tabs.select("items");
    },
  };
  const mapNodeIds = listMapNodeIds(agent);
  const [conversation, inspector, eventList, itemList, waterfall] = [
    createConversation(context, log.transcript),
    createInspector(context),
    createEventList(context, log),
    createMapItemList(context, log, mapNodeIds),
    createWaterfall(context, log),
  ];
  const eventCountLabel = h("span.muted.number");
  const progress = h("p.log-progress");
  const views = [
    { name: "waterfall", label: ["Waterfall"], view: waterfall },
    { name: "graph", label: ["Graph"], view: createGraphView(context, log, agent) },
    { name: "events", label: ["Events", eventCountLabel], view: eventList },
    ...(mapNodeIds.length > 0 ? [{ name: "items", label: ["Items"], view: itemList }] : []),
  ];
  const tabs = createTabs(
    views,
    query.get("view") ?? (GRAPH_ALGORITHMS.includes(agent?.algorithm) ? "graph" : ""),
  );
  let requestedSeq = query.has("seq") ? Number(query.get("seq")) : NaN;

  function update() {
    const { next_seq } = getRun();
    progress.hidden = log.isLoaded;
    progress.textContent = `Loading the log: ${formatCount(log.events.length)} of ${formatCount(next_seq)} events`;
    eventCountLabel.textContent = formatCount(log.events.length);
    tabs.update();
    if (log.isLoaded) conversation.update();
    if (log.events[requestedSeq]) {
      context.inspect(`Event ${requestedSeq}`, [log.events[requestedSeq]]);
      eventList.reveal(log.events[requestedSeq]);
      requestedSeq = NaN;
    }
  }
  const element = h(
    "div.panes",
    conversation.element,
    h(
      "section.pane",
      tabs.bar,
      progress,
      ...views.map(({ view }) => view.element),
      inspector.element,
    ),
  );
  return { element, update, updateClock: () => waterfall.element.hidden || waterfall.update() };
}

/**
 * @param {HTMLElement} page
 * @param {Run} run
 * @param {Responses["GetRunAgent"]} runAgent
 * @param {PageContext} context
 * @param {(error: unknown) => void} showError
 */
function renderRun(page, run, runAgent, context, showError) {
  const [{ caller, signal }, { run_id }] = [context, run];
  const log = new RunLog(run.next_seq);
  const agent = runAgent.agent && JSON.parse(runAgent.agent.definition);
  const panes = createPanes(log, () => run, agent, context);
  const controls = createRunControls(caller, () => run, log);
  const [state, usage] = [h("span.state", { role: "status" }), h("div.usage")];
  const [metadata, waitList] = [h("dl.metadata"), h("ul")];
  const waits = h("div.waits", h("span.muted", "Waiting for"), waitList);
  const staleNotice = createStaleNotice();
  const heading = createPageHeading(run_id, state, controls.element);
  heading.prepend(h("a.muted", { href: "#/runs" }, "Runs"), h("span.muted", "/"));
  page.replaceChildren(
    staleNotice.element,
    heading,
    controls.action.element,
    h("div.summary", metadata, usage),
    waits,
    panes.element,
  );

  const renderSummary = () => {
    reconcileChildren(state, [createRunStatusBadge(run)]);
    reconcileChildren(metadata, renderMetadata(run, runAgent.model, log.events[0]?.body ?? {}));
    reconcileChildren(usage, renderUsage(run));
    reconcileChildren(waitList, renderWaits(run));
    waits.hidden = run.waiting_for.length === 0;
    controls.update();
  };
  const renderLog = throttle(RENDER_INTERVAL_MS, () => {
    page.setAttribute("aria-busy", String(!log.isLoaded));
    renderSummary();
    panes.update();
  });
  const failedSources = new Set();
  /**
   * @param {"stream" | "status"} source
   * @param {boolean} isCurrent
   */
  const setCurrent = (source, isCurrent) => {
    failedSources[isCurrent ? "delete" : "add"](source);
    staleNotice.setStale(failedSources.size > 0);
  };

  const followLog = throttle(0, () => {
    const buildRequest = () => ({ run_id, from_seq: log.events.length, previews: true });
    return followStream("WatchRun", buildRequest, signal, {
      onMessage: ({ events, previews }) => {
        for (const event of events) log.add(event);
        for (const preview of previews) log.addPreview(preview);
        if (events.length + previews.length > 0) renderLog();
        if (events.length > 0 && log.events.length > run.next_seq) refreshRun();
      },
      isComplete: () => log.outcome !== undefined && log.events.length >= run.next_seq,
      onConnectionChange: (isConnected) => setCurrent("stream", isConnected),
    }).catch(showError);
  });
  const refreshRun = throttle(MIN_REFRESH_INTERVAL_MS, async () => {
    try {
      ({ run } = await callRpc("GetRun", { run_id }, signal));
      setCurrent("status", true);
      renderSummary();
      // The stream ends with the run, but its children end, and are logged, afterwards.
      if (run.next_seq > log.events.length) followLog();
    } catch (error) {
      if (isTransient(error)) setCurrent("status", false);
      else showError(error);
    }
  });

  renderLog();
  followLog();
  pollServer(POLL_INTERVAL_MS, signal, refreshRun);
  runPeriodically(CLOCK_INTERVAL_MS, signal, () => {
    if (run.status !== "running" || failedSources.size > 0) return;
    reconcileChildren(usage, renderUsage(run));
    panes.updateClock();
  });
}

/**
 * @param {string} run_id
 * @param {PageContext} context
 */
export function renderRunPage(run_id, context) {
  const page = h("div.page.run", { "aria-busy": "true" });
  const errorController = new AbortController();
  const signal = AbortSignal.any([context.signal, errorController.signal]);
  /** @param {unknown} error */
  const showError = (error) => {
    if (signal.aborted) return;
    errorController.abort();
    page.removeAttribute("aria-busy");
    page.replaceChildren(createPageHeading(run_id), createErrorState(error));
  };
  Promise.all([callRpc("GetRun", { run_id }, signal), callRpc("GetRunAgent", { run_id }, signal)])
    .then(([{ run }, runAgent]) =>
      renderRun(page, run, runAgent, { ...context, signal }, showError),
    )
    .catch(showError);
  return page;
}
