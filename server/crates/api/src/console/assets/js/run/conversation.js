// The conversation of a run. Only a range of its items is rendered, initially the latest.

import { formatCount } from "../format.js";
import { setChildren, h } from "../ui/dom.js";
import { createItemView } from "./items.js";

/** @import { Item } from "./transcript.js" */

const PAGE_SIZE = 60;
/** Within this distance of the end, the view scrolls automatically to new items. */
const NEAR_END_PX = 40;

/**
 * @param {import("./items.js").RunContext} context
 * @param {import("./transcript.js").Transcript} transcript
 */
export function createConversation(context, { items }) {
  /** @type {Map<Item, import("./items.js").ItemView & {version: number}>} */
  let renderedItems = new Map();
  let [first, end, isFollowing] = [0, 0, true];
  const list = h("div.items");
  const earlier = h("button.more", { onclick: () => setVisibleRange(first - PAGE_SIZE, end) });
  const later = h("button.more", { onclick: () => setVisibleRange(first, end + PAGE_SIZE) });
  const toStart = h("button.ghost", { onclick: () => jumpToEdge(false) }, "Start");
  const toEnd = h("button.ghost", { onclick: () => jumpToEdge(true) }, "Latest");
  const scroller = h(
    "div.conversation",
    { tabindex: 0, "aria-label": "Conversation", role: "region" },
    earlier,
    list,
    later,
  );
  const isNearEnd = () =>
    scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;

  function renderItems() {
    const previousItems = renderedItems;
    renderedItems = new Map();
    for (const item of items.slice(first, end)) {
      const { version } = item;
      const cachedItem = previousItems.get(item);
      const isCurrent = cachedItem?.version === version;
      if (!isCurrent) cachedItem?.update?.();
      const view = isCurrent || cachedItem?.update ? cachedItem : createItemView(context, item);
      renderedItems.set(item, { ...view, version });
    }
    setChildren(
      list,
      [...renderedItems.values()].map(({ element }) => element),
    );
    earlier.hidden = first === 0;
    earlier.textContent = `Show earlier (${formatCount(first)})`;
    later.hidden = end >= items.length;
    later.textContent = `Show later (${formatCount(items.length - end)})`;
    toStart.hidden = toEnd.hidden = items.length <= PAGE_SIZE;
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  function setVisibleRange(from, to) {
    const anchor = list.firstElementChild;
    const getAnchorOffset = () => anchor?.getBoundingClientRect().top ?? 0;
    const previousOffset = getAnchorOffset();
    [first, end, isFollowing] = [Math.max(0, from), to, false];
    renderItems();
    scroller.scrollTop += getAnchorOffset() - previousOffset;
  }

  /** @param {boolean} toLatest */
  function jumpToEdge(toLatest) {
    isFollowing = toLatest;
    first = toLatest ? Math.max(0, items.length - PAGE_SIZE) : 0;
    end = first + 2 * PAGE_SIZE;
    renderItems();
    scroller.scrollTop = toLatest ? scroller.scrollHeight : 0;
  }

  function update() {
    // Scrolling would move the text that the user is selecting.
    const selection = getSelection();
    const hasSelection = selection?.type === "Range" && list.contains(selection.anchorNode);
    if (list.childElementCount > 0)
      isFollowing = !hasSelection && later.hidden === true && isNearEnd();
    if (isFollowing) jumpToEdge(true);
    else renderItems();
  }

  const heading = h("header.pane-bar", h("h2", "Conversation"), toStart, toEnd);
  return { element: h("section.pane", heading, scroller), update };
}
