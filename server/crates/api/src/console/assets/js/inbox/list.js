// The cards of the inbox. A card is shown as settled only after the server has said so.

import { h } from "../ui/dom.js";
import { createCard } from "./card.js";
import { fetchOutcome } from "./outcomes.js";
import { loadInbox } from "./sources.js";

/** @import { Caller, InboxItem } from "../types.js" */

/** @param {InboxItem} item */
function getItemKey(item) {
  const version = item.kind === "budget" ? item.budget : item.seq;
  const group = item.kind === "parked" ? item.group : "";
  return JSON.stringify([item.kind, item.run_id, group, version, item.time]);
}

/**
 * A settled card keeps its position and new cards are appended, so that a layout shift cannot
 * redirect a click to another call.
 * @param {Caller} caller
 * @param {import("./sources.js").InboxFilter} filter
 * @param {AbortSignal} signal
 */
export function createCardList(caller, filter, signal) {
  /** @type {Map<string, ReturnType<typeof createCard>>} */
  const pendingCards = new Map();
  const element = h("div.inbox");

  /** @param {import("./sources.js").InboxLimits} limits */
  async function update(limits) {
    const inbox = await loadInbox(caller, filter, limits, signal);
    const itemsByKey = new Map(inbox.items.map((item) => [getItemKey(item), item]));
    for (const [key, card] of pendingCards) {
      card.updateTimes();
      if (itemsByKey.has(key)) continue;
      const isListingComplete = inbox.completeKinds.includes(card.item.kind);
      const outcome = await fetchOutcome(card.item, isListingComplete, signal);
      if (!outcome) continue;
      card.showOutcome(outcome);
      pendingCards.delete(key);
    }
    for (const [key, item] of [...itemsByKey].slice(0, limits.itemCount)) {
      if (pendingCards.has(key)) continue;
      const card = createCard(caller, item);
      pendingCards.set(key, card);
      element.append(card.element);
    }
    return { ...inbox, shownCount: pendingCards.size };
  }
  return { element, update };
}
