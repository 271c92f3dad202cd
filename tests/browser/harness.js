// The browser and the server that all suites share, and their helpers.

import assert from "node:assert/strict";
import { join } from "node:path";
import { after, test } from "node:test";

import axe from "axe-core";

import { launchBrowser, openPage } from "./browser.js";
import { startMockModel, startServer } from "./fixtures.js";

const TEST_TIMEOUT_MS = 180_000;
const PHONE_VIEWPORT = { width: 390, height: 844 };
const WCAG_TAGS = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"];

/** The `skip` option of a test that is too slow to run by default. */
export const OPT_IN_SKIP = !process.env.ALL_CHECKS && "ALL_CHECKS is not set";

export let browser, server, model;
let setup;
const config = { providers: {} };
const scriptedReplies = [];

/**
 * Adds to the shared server's configuration. It must be called before the first test starts.
 * @param {Record<string, object>} fixtures Sections of `runlog.yaml`, and `replies` for `demo`.
 */
export function addFixtures({ replies = [], ...sections }) {
  scriptedReplies.push(...replies);
  for (const [name, entries] of Object.entries(sections)) {
    config[name] = Array.isArray(entries)
      ? [...(config[name] ?? []), ...entries]
      : { ...config[name], ...entries };
  }
}

/**
 * Starts another server, with the providers `mock` and `demo`.
 * @param {object} serverConfig
 * @param {object[]} replies The script of `demo`.
 */
export function startConfiguredServer(serverConfig, replies) {
  const providers = {
    mock: { api: "openai-chat", base_url: model.url },
    demo: { api: "scripted", script: "replies.yaml" },
    ...serverConfig.providers,
  };
  // The first match applies, so one suite's default reply must not hide another's replies.
  const orderedReplies = replies.toSorted((a, b) => Number(!a.model) - Number(!b.model));
  return startServer({
    "runlog.yaml": { ...serverConfig, providers },
    "replies.yaml": { replies: orderedReplies },
  });
}

async function startSharedFixtures() {
  model = await startMockModel();
  [browser, server] = await Promise.all([
    launchBrowser(),
    startConfiguredServer(config, scriptedReplies),
  ]);
}

after(() => Promise.all([browser?.close(), server?.close()]));

/**
 * Runs `body` with a page in a new browser profile, and fails on any error in the page.
 * @param {string} name
 * @param {(page: import("playwright-core").Page, t: import("node:test").TestContext) => Promise<void>} body
 * @param {object} [options]
 * @param {(t: import("node:test").TestContext) => Promise<string>} [options.getBaseUrl] The
 *   default is the shared server's URL.
 * @param {string | false} [options.skip]
 */
export function testInBrowser(name, body, { getBaseUrl, skip } = {}) {
  test(name, { timeout: TEST_TIMEOUT_MS, skip }, async (t) => {
    await (setup ??= startSharedFixtures());
    const { page, errors } = await openPage(browser, (await getBaseUrl?.(t)) ?? server.url);
    try {
      await body(page, t);
    } finally {
      await page.context().close();
      assert.deepEqual(errors, []);
    }
  });
}

export function getButton(scope, name) {
  return scope.getByRole("button", { name, exact: true });
}

export function waitForText(scope, text) {
  return scope.getByText(text, { exact: true }).first().waitFor();
}

/**
 * @param {import("playwright-core").Page} page
 * @param {object} runOnly The rules to run, as in axe-core's options.
 */
async function findViolations(page, runOnly) {
  const { violations } = await page.evaluate(
    (options) => window.axe.run({ resultTypes: ["violations"], ...options }),
    { runOnly },
  );
  return violations.flatMap(({ id, nodes }) =>
    nodes.map(({ html, failureSummary }) => `${id}: ${html}\n${failureSummary}`),
  );
}

/**
 * Asserts that `page` meets WCAG 2.2 AA in both themes, and does not scroll sideways on a phone.
 * @param {import("playwright-core").Page} page
 * @param {string} [name] Names the screenshots, if the variable SCREENSHOTS names a directory.
 */
export async function assertAccessible(page, name) {
  const saveScreenshot = async (variant) => {
    if (!name || !process.env.SCREENSHOTS) return;
    await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}-${variant}.png`) });
  };
  if (await page.evaluate(() => !window.axe)) await page.evaluate(axe.source);
  const viewport = page.viewportSize();
  await saveScreenshot("light");
  const violations = await findViolations(page, { type: "tag", values: WCAG_TAGS });
  await page.emulateMedia({ colorScheme: "dark" });
  await saveScreenshot("dark");
  violations.push(...(await findViolations(page, { type: "rule", values: ["color-contrast"] })));
  await page.emulateMedia({ colorScheme: "light" });
  await page.setViewportSize(PHONE_VIEWPORT);
  await saveScreenshot("phone");
  const overflowingTags = await page.evaluate(() =>
    [...document.querySelectorAll("html, header.bar, main, dialog")]
      .filter(({ scrollWidth, clientWidth }) => scrollWidth > clientWidth)
      .map(({ localName }) => localName),
  );
  await page.setViewportSize(viewport);
  assert.deepEqual({ violations, overflowingTags }, { violations: [], overflowingTags: [] });
}

/**
 * Calls `assertAccessible` only if ALL_CHECKS or SCREENSHOTS is set, since axe-core is slow.
 * @param {import("playwright-core").Page} page
 * @param {string} name
 */
export async function assertAccessibleIfEnabled(page, name) {
  if (!OPT_IN_SKIP || process.env.SCREENSHOTS) await assertAccessible(page, name);
}
