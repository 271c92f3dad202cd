// Waits for the states on a run's page.

import { waitForText } from "./harness.js";

export function waitForStatus(page, status) {
  return waitForText(page.locator(".state"), status);
}

export function waitForNodeState(page, id, state) {
  return page.locator(`.node[data-id="${id}"][data-state="${state}"]`).waitFor();
}
