// The tabs of a run's second pane. Only the selected view is updated.

import { updateQuery } from "../routes.js";
import { h } from "../ui/dom.js";

/** @typedef {{element: HTMLElement, update: () => void}} View */

/**
 * @param {{name: string, label: import("../ui/dom.js").Child[], view: View}[]} tabs
 * @param {string} initial
 */
export function createTabs(tabs, initial) {
  let selectedIndex = Math.max(
    0,
    tabs.findIndex(({ name }) => name === initial),
  );

  function update() {
    tabs.forEach(({ view }, index) => {
      view.element.hidden = index !== selectedIndex;
      buttons[index].setAttribute("aria-selected", String(index === selectedIndex));
      buttons[index].tabIndex = index === selectedIndex ? 0 : -1;
    });
    tabs[selectedIndex].view.update();
  }

  /** @param {number} index */
  function selectTab(index) {
    selectedIndex = (index + tabs.length) % tabs.length;
    updateQuery({ view: tabs[selectedIndex].name });
    update();
    buttons[selectedIndex].focus();
  }

  /** @param {KeyboardEvent} event */
  const onkeydown = ({ key }) => {
    if (key === "ArrowRight" || key === "ArrowLeft")
      selectTab(selectedIndex + (key === "ArrowRight" ? 1 : -1));
  };
  const buttons = tabs.map(({ name, label, view }, index) => {
    view.element.role = "tabpanel";
    view.element.setAttribute("aria-labelledby", `tab-${name}`);
    return h(
      "button",
      { role: "tab", id: `tab-${name}`, "data-key": index + 1, onclick: () => selectTab(index) },
      ...label,
    );
  });
  return {
    bar: h("div.pane-bar", { role: "tablist", onkeydown }, ...buttons),
    update,
    select: (/** @type {string} */ name) => selectTab(tabs.findIndex((tab) => tab.name === name)),
  };
}
