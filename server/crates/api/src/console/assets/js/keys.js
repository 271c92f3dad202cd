// Keyboard shortcuts. A page registers them with attributes: `data-key` on a control that a key
// clicks or focuses, and `data-row` on the elements that j and k move between.

import { SECTIONS } from "./routes.js";
import { openDialog } from "./ui/dialog.js";
import { h } from "./ui/dom.js";

/** Present if the user has disabled the shortcuts, which speech input can trigger by accident. */
const DISABLED_KEY = "runlog.shortcuts-disabled";

const SHORTCUTS = [
  ...SECTIONS.map(({ key, label }) => [`g ${key}`, `Go to ${label}`]),
  ["j k", "Next and previous row"],
  ["/", "Filter"],
  ["[ ]", "Newer and older runs"],
  ["1 2 3 4", "Waterfall, graph, events and items"],
  ["p", "Pause or resume the run"],
  ["b", "Change its budget"],
  ["r", "Retry the run"],
  ["f", "Fork the run"],
  ["c", "Cancel the run"],
  ["t", "Light or dark"],
  ["?", "This list"],
];

export function showShortcuts() {
  const rows = SHORTCUTS.flatMap(([keys, description]) => [
    h("dt", ...keys.split(" ").map((key) => h("kbd", key))),
    h("dd", description),
  ]);
  const checkbox = h("input", {
    type: "checkbox",
    checked: !localStorage.getItem(DISABLED_KEY),
    onchange: ({ target }) =>
      target.checked
        ? localStorage.removeItem(DISABLED_KEY)
        : localStorage.setItem(DISABLED_KEY, "true"),
  });
  const setting = h("label.check", checkbox, "Enable the shortcuts");
  openDialog("Keyboard shortcuts", [h("dl.shortcuts", ...rows), setting]);
}

/** @param {string} selector */
function findVisibleElements(selector) {
  const elements = /** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll(selector));
  return [...elements].filter((element) => element.checkVisibility());
}

/** @param {number} step */
function moveFocus(step) {
  const rows = findVisibleElements("[data-row]");
  const focusedIndex = rows.findIndex((row) => row.contains(document.activeElement));
  rows[Math.max(0, Math.min(rows.length - 1, focusedIndex + step))]?.focus();
}

/**
 * @param {string} key
 * @param {string} previousKey
 * @returns {boolean} Whether `key` is a shortcut.
 */
function handleKey(key, previousKey) {
  const control = findVisibleElements("[data-key]").find((element) => element.dataset.key === key);
  const section = SECTIONS.find((candidate) => candidate.key === key);
  if (previousKey === "g" && section) location.hash = section.path;
  else if (key === "j" || key === "k") moveFocus(key === "j" ? 1 : -1);
  else if (control instanceof HTMLInputElement || control instanceof HTMLTextAreaElement)
    control.select();
  else if (control) control.click();
  else return false;
  return true;
}

export function listenForKeys() {
  let previousKey = "";
  addEventListener("keydown", (event) => {
    const { key, target, ctrlKey, metaKey, altKey, defaultPrevented } = event;
    if (ctrlKey || metaKey || altKey || defaultPrevented) return;
    if (document.querySelector("dialog[open]") || localStorage.getItem(DISABLED_KEY)) return;
    if (target instanceof HTMLElement && target.matches("input, select, textarea")) {
      if (key === "Escape") target.blur();
      return;
    }
    if (handleKey(key, previousKey)) event.preventDefault();
    previousKey = key;
  });
}
