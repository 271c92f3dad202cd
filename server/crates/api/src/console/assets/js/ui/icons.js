// Line icons on a 16 by 16 grid.

import { h, svg } from "./dom.js";

const CIRCLE_PATH = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 1 0 0-12.5";

const PATHS = {
  alert: `${CIRCLE_PATH}M8 5v3.5M8 11v.01`,
  approval: "M8 1.75l5 1.75v4c0 3.2-2 5.5-5 6.75c-3-1.25-5-3.55-5-6.75v-4zM5.9 8l1.5 1.5l2.7-3",
  check: `${CIRCLE_PATH}M5.4 8.2l1.8 1.8l3.4-3.8`,
  child: "M3.5 2.5v5a2.5 2.5 0 0 0 2.5 2.5h7M10 7l3 3l-3 3",
  close: "M4 4l8 8M12 4l-8 8",
  exit: "M6.5 2.5h-3v11h3M7 8h7M11.5 5.5L14 8l-2.5 2.5",
  fork: "M4 2v12M4 10.5c0-3 8-1.5 8-5.5V2M10 4l2-2l2 2",
  graph: "M5.5 1.75h5v3.5h-5zM1.5 10.75h5v3.5h-5zM9.5 10.75h5v3.5h-5zM8 5.25V8M4 10.75V8h8v2.75",
  keyboard: "M1.5 4h13v8.5h-13zM4.5 6.75h.01M7 6.75h.01M9.25 6.75h.01M11.5 6.75h.01M5 9.75h6",
  model:
    "M8 1.75c.5 3.7 2.55 5.75 6.25 6.25c-3.7.5-5.75 2.55-6.25 6.25c-.5-3.7-2.55-5.75-6.25-6.25c3.7-.5 5.75-2.55 6.25-6.25z",
  note: `${CIRCLE_PATH}M8 7.5V11M8 5v.01`,
  runs: "M2 4h6M5 8h7M9 12h5",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 1 0 0-9M10.3 10.3L14 14",
  step: "M2 13.25h4v-3.5h4v-3.5h4v-3.5",
  theme: `${CIRCLE_PATH}M8 1.75v12.5M8 5l3.5-2M8 8.2l5.5-3.1M8 11.4l6.2-3.5`,
  tool: "M2 2.75h12v10.5h-12zM4.75 6l2 2l-2 2M8.5 10.25h2.75",
  user: "M8 2.25a2.75 2.75 0 1 0 0 5.5a2.75 2.75 0 1 0 0-5.5M2.75 13.75c.5-2.4 2.5-3.5 5.25-3.5s4.75 1.1 5.25 3.5",
  wait: `${CIRCLE_PATH}M8 4.75V8l2.25 1.5`,
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function createIcon(name) {
  return svg(
    "svg.icon",
    { viewBox: "0 0 16 16", "aria-hidden": "true" },
    svg("path", { d: PATHS[name] }),
  );
}

/**
 * @param {IconName} name
 * @param {string} label
 * @param {import("./dom.js").Attributes} attributes
 */
export function createIconButton(name, label, attributes) {
  return h(
    "button.ghost.square",
    { type: "button", title: label, "aria-label": label, ...attributes },
    createIcon(name),
  );
}
