// The items of a workflow's maps.

import { formatCount, formatDuration, toSentenceCase } from "../format.js";
import { h } from "../ui/dom.js";
import { createEmptyState } from "../ui/notices.js";
import { RowList } from "../ui/row-list.js";
import { createSelect, createStatusBadge } from "../ui/widgets.js";
import { getItemState } from "./maps.js";

/** @import { MapItem } from "./maps.js" */

const PREVIEW_CHARACTERS = 160;
const ALL_STATES = ["", "Any state"];

/**
 * @param {import("./items.js").RunContext} context
 * @param {import("./log.js").RunLog} log
 * @param {string[]} nodeIds The workflow's maps.
 */
export function createMapItemList(context, log, nodeIds) {
  const nodeSelect = createSelect(
    "node",
    "Map",
    nodeIds.map((id) => [id, id]),
  );
  const stateSelect = createSelect("state", "Item state", [ALL_STATES]);

  /** @param {MapItem} item */
  const renderCells = (item) => {
    const { index, value, call } = item;
    return [
      h("span.number.muted", `[${index}]`),
      h("span.mono", JSON.stringify(value)?.slice(0, PREVIEW_CHARACTERS) ?? "Not loaded"),
      createStatusBadge(getItemState(item, log.outcome)),
      h("span.number.muted", call?.result && formatDuration(call.result.at - call.request.at)),
    ];
  };
  const list = new RowList("Items", renderCells, ({ index, call, failure }) => {
    const events = [call?.request, call?.result, failure].filter((event) => event !== undefined);
    context.inspect(`${nodeSelect.value}[${index}]`, events);
  });
  const emptyState = createEmptyState(
    "runs",
    "No items",
    "A map’s items appear here once it has started.",
  );

  /** @param {Partial<Record<string, MapItem[]>>} itemsByState */
  function updateStateOptions(itemsByState) {
    for (const state of Object.keys(itemsByState)) {
      const isListed = [...stateSelect.options].some(({ value }) => value === state);
      if (!isListed) stateSelect.append(h("option", { value: state }));
    }
    for (const option of [...stateSelect.options].slice(1)) {
      const count = itemsByState[option.value]?.length ?? 0;
      const label = `${toSentenceCase(option.value)} (${formatCount(count)})`;
      if (option.text !== label) option.text = label;
    }
  }

  function update() {
    const items = (log.isLoaded && log.maps.byNode.get(nodeSelect.value)?.items) || [];
    const itemsByState = Object.groupBy(items, (item) => getItemState(item, log.outcome));
    updateStateOptions(itemsByState);
    list.element.hidden = items.length === 0;
    emptyState.hidden = items.length > 0 || !log.isLoaded;
    list.show(stateSelect.value ? (itemsByState[stateSelect.value] ?? []) : items);
  }

  /** @param {string} nodeId */
  function selectNode(nodeId) {
    [nodeSelect.value, stateSelect.value] = [nodeId, ""];
  }
  const filters = h("div.filter", { onchange: update }, nodeSelect, stateSelect);
  return {
    element: h("div.view.map-items", filters, list.element, emptyState),
    update,
    selectNode,
  };
}
