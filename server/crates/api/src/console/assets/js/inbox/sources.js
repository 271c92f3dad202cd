// Merges the server's listings of what waits for a person into one list, oldest first.

import { callRpc, iteratePages } from "../api.js";
import { hasAnyScope } from "../routes.js";

/** @import { Caller, InboxItem, Paged } from "../types.js" */

/**
 * `run_id` applies only to approvals, questions and unknown outcomes, and includes descendants.
 * @typedef {{kinds?: string[], agent?: string, user?: string, run_id?: string}} InboxFilter
 */
/** @typedef {{itemCount: number, pageCount: number}} InboxLimits `pageCount` is for each kind. */
/** @typedef {{items: InboxItem[], isLast: boolean}} ItemPage */
/** @typedef {(filter: InboxFilter, signal: AbortSignal) => AsyncGenerator<ItemPage>} ListItems */

/**
 * @template {Paged} Page
 * @param {AsyncGenerator<Page>} pages
 * @param {(page: Page) => InboxItem[]} getItems
 */
async function* mapPages(pages, getItems) {
  for await (const page of pages) yield { items: getItems(page), isLast: !page.next_page_token };
}

/** @type {ListItems} */
function listApprovals({ run_id }, signal) {
  const pages = iteratePages("ListApprovals", { run_id, include_descendants: true }, signal);
  return mapPages(pages, ({ approvals }) =>
    approvals.map((call) => ({ ...call, kind: "approval", time: call.requested_at })),
  );
}

/** @type {ListItems} */
function listQuestions({ run_id }, signal) {
  return mapPages(iteratePages("ListQuestions", { run_id }, signal), ({ questions }) =>
    questions.map((call) => ({ ...call, kind: "question", time: call.asked_at })),
  );
}

/** @type {ListItems} */
function listUnknownOutcomes({ run_id }, signal) {
  return mapPages(iteratePages("ListUnresolved", { run_id }, signal), ({ calls }) =>
    calls.map((call) => ({ ...call, kind: "unresolved", time: call.requested_at })),
  );
}

/** @type {ListItems} */
function listExhaustedBudgets({ agent, user }, signal) {
  const pages = iteratePages("ListRuns", { status: "paused_by_budget", agent, user }, signal);
  return mapPages(pages, ({ runs }) =>
    runs.map((run) => ({ ...run, kind: "budget", time: run.started_at })),
  );
}

/** @type {ListItems} */
async function* listParkedEvents(_, signal) {
  const { groups } = await callRpc("ListGroups", {}, signal);
  const names = groups.filter(({ parked }) => parked > 0).map(({ name }) => name);
  for (const group of names) {
    const pages = mapPages(iteratePages("ListParked", { group }, signal), ({ parked }) =>
      parked.map((event) => ({ ...event, group, kind: "parked", time: event.parked_at })),
    );
    for await (const page of pages)
      yield { ...page, isLast: page.isLast && group === names.at(-1) };
  }
}

/** A listing that the server does not sort oldest first is read up to the limit of pages. */
const SOURCES = [
  { kind: "approval", scopes: ["read", "approve"], isSorted: true, listItems: listApprovals },
  { kind: "question", scopes: ["read"], isSorted: true, listItems: listQuestions },
  { kind: "unresolved", scopes: ["read", "approve"], listItems: listUnknownOutcomes },
  { kind: "budget", scopes: ["read"], listItems: listExhaustedBudgets },
  { kind: "parked", scopes: ["admin"], listItems: listParkedEvents },
];

/**
 * @param {(typeof SOURCES)[number]} source
 * @param {InboxFilter} filter
 * @param {InboxLimits} limits
 * @param {AbortSignal} signal
 */
async function loadSource({ kind, isSorted, listItems }, filter, limits, signal) {
  /** @type {InboxItem[]} */
  const items = [];
  const matchesFilter = (/** @type {InboxItem} */ { agent, user }) =>
    (!filter.agent || agent === filter.agent) && (!filter.user || user === filter.user);
  let pageCount = 0;
  for await (const page of listItems(filter, signal)) {
    items.push(...page.items.filter(matchesFilter));
    const hasOldest = isSorted && items.length >= limits.itemCount;
    if (!page.isLast && (hasOldest || ++pageCount >= limits.pageCount)) {
      return { kind, items, isComplete: false, hasOldest };
    }
  }
  return { kind, items, isComplete: true, hasOldest: true };
}

/** @param {Caller} caller */
export function listReadableKinds(caller) {
  return SOURCES.filter(({ scopes }) => hasAnyScope(caller, scopes)).map(({ kind }) => kind);
}

/**
 * If `hasOldest`, no item that was not read is older than the first `limits.itemCount`.
 * @param {Caller} caller
 * @param {InboxFilter} filter
 * @param {InboxLimits} limits
 * @param {AbortSignal} signal
 */
export async function loadInbox(caller, filter, limits, signal) {
  // The server reports a missing scope if the filter or the caller leaves no other kind.
  const kinds = filter.kinds ?? listReadableKinds(caller);
  const sources = SOURCES.filter(({ kind }) => kinds.length === 0 || kinds.includes(kind));
  const results = await Promise.all(
    sources.map((source) => loadSource(source, filter, limits, signal)),
  );
  const getTimeMs = (/** @type {InboxItem} */ { time }) => (time ? Date.parse(time) : 0);
  return {
    items: results.flatMap(({ items }) => items).sort((a, b) => getTimeMs(a) - getTimeMs(b)),
    completeKinds: results.filter(({ isComplete }) => isComplete).map(({ kind }) => kind),
    isComplete: results.every(({ isComplete }) => isComplete),
    hasOldest: results.every(({ hasOldest }) => hasOldest),
  };
}
