// Everything that waits for a person.

import { formatCount } from "../format.js";
import { KINDS } from "../inbox/card.js";
import { createCardList } from "../inbox/list.js";
import { listReadableKinds } from "../inbox/sources.js";
import { updateQuery } from "../routes.js";
import { requestRefresh } from "../schedule.js";
import { h } from "../ui/dom.js";
import { createEmptyState, createPollingView } from "../ui/notices.js";
import { createPageHeading, createSelect } from "../ui/widgets.js";

/** @import { Caller, PageContext } from "../types.js" */

/** "Show more" raises the limits by these amounts. */
const LIMIT_STEPS = { itemCount: 50, pageCount: 10 };

/** @param {Awaited<ReturnType<ReturnType<typeof createCardList>["update"]>>} inbox */
function describeInbox({ items, shownCount, isComplete, hasOldest }) {
  if (isComplete && shownCount === 0) return "Nothing else is waiting.";
  const total = `${isComplete ? "" : "at least "}${formatCount(Math.max(items.length, shownCount))}`;
  const warning = hasOldest ? "" : " Not everything has been searched yet.";
  return `Showing ${formatCount(shownCount)} of ${total} waiting.${warning}`;
}

/**
 * @param {Caller} caller
 * @param {Record<string, string>} filters
 * @param {AbortSignal} signal
 */
function renderResults(caller, { kind, agent, user }, signal) {
  const list = createCardList(caller, { kinds: kind ? [kind] : undefined, agent, user }, signal);
  const limits = { ...LIMIT_STEPS };
  const showMore = () => {
    limits.itemCount += LIMIT_STEPS.itemCount;
    limits.pageCount += LIMIT_STEPS.pageCount;
    requestRefresh();
  };
  const [summary, moreButton] = [h("span.muted"), h("button", { onclick: showMore }, "Show more")];
  const pager = h("div.pager", summary, h("div.actions", moreButton));
  const emptyState =
    kind || agent || user
      ? createEmptyState("search", "Nothing matches", "An agent or a user needs its whole name.")
      : createEmptyState("check", "Nothing is waiting", "What needs a decision appears here.");
  return createPollingView(h("div", list.element, emptyState, pager), signal, async () => {
    const inbox = await list.update({ ...limits });
    pager.hidden = inbox.isComplete && list.element.childElementCount === 0;
    emptyState.hidden = !pager.hidden;
    moreButton.hidden = inbox.isComplete && inbox.items.length <= inbox.shownCount;
    summary.textContent = describeInbox(inbox);
  });
}

/** @param {PageContext} context */
export function renderInboxPage({ caller, query, signal }) {
  const readableKinds = listReadableKinds(caller);
  const kindOptions = Object.entries(KINDS)
    .filter(([kind]) => readableKinds.includes(kind))
    .map(([kind, { label }]) => [kind, `${label}s`]);
  /** @param {string} label */
  const createInput = (label) =>
    h("input", { name: label.toLowerCase(), placeholder: label, "aria-label": label });
  const [agentInput, userInput] = [createInput("Agent"), createInput("User")];
  agentInput.dataset.key = "/";
  userInput.hidden = caller.user !== "";
  const kindSelect = createSelect("kind", "Kind", [["", "Any kind"], ...kindOptions]);
  const controls = [kindSelect, agentInput, userInput];
  for (const control of controls) control.value = query.get(control.name) ?? "";
  if (kindSelect.selectedIndex < 0) kindSelect.value = "";

  const results = h("div");
  let resultsController = new AbortController();
  const showResults = () => {
    resultsController.abort();
    resultsController = new AbortController();
    const filters = Object.fromEntries(controls.map(({ name, value }) => [name, value.trim()]));
    updateQuery(filters);
    const resultsSignal = AbortSignal.any([signal, resultsController.signal]);
    results.replaceChildren(renderResults(caller, filters, resultsSignal));
  };
  const onsubmit = (/** @type {SubmitEvent} */ event) => event.preventDefault();
  const form = h("form.filters", { onchange: showResults, onsubmit }, ...controls);
  showResults();
  return h("div.page.narrow", createPageHeading("Inbox", form), results);
}
