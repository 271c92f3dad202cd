// Times each page of the console on a large store, and prints the median of three attempts.
// Usage: RUNLOG=PROGRAM CHROMIUM=PROGRAM node measure.js DATA_DIRECTORY [ROUTE_PATTERN]

import assert from "node:assert/strict";
import { resolve } from "node:path";

import { launchBrowser, openPage } from "./browser.js";
import { startLargeServer } from "./large-store.js";

const ATTEMPT_COUNT = 3;
const CURRENT_VIEW = '.polling-view[data-state="current"]';
const LOADED_RUN = '.run[aria-busy="false"] .outcome';

/** Each route, and a selector that matches once its page has its data. */
const PAGES = [
  ...[
    "/runs",
    "/runs?children=1",
    "/runs?status=success",
    "/runs?agent=rare",
    "/runs?label=batch%3D7&user=user7&hours=720",
    "/runs?status=running&agent=common",
    "/overview",
    "/overview?days=90&by=user",
    "/inbox",
    "/agents",
    "/schedules",
    "/workers",
  ].map((route) => [route, CURRENT_VIEW]),
  ["/agents/support/chat", ".chat textarea"],
  ["/runs/short", LOADED_RUN],
  ["/runs/long", ".waterfall [role=option]"],
  ["/runs/long", LOADED_RUN],
  ["/runs/map", ".usage-item"],
  ["/runs/map", LOADED_RUN],
];

/**
 * Goes to `route` if it is given. Returns the milliseconds from then, or else from the start of the
 * document's load, until a frame has been drawn with an element that matches `selector`.
 * @param {import("playwright-core").Page} page
 * @param {string} selector
 * @param {string} [route]
 */
function measureWait(page, selector, route) {
  const waitInPage = async ([expectedSelector, hash]) => {
    const start = hash ? performance.now() : 0;
    if (hash) {
      document.querySelector("main").replaceChildren();
      location.hash = hash;
    }
    while (!document.querySelector(expectedSelector)) await new Promise(requestAnimationFrame);
    await new Promise((resolve) => setTimeout(resolve));
    return performance.now() - start;
  };
  return page.evaluate(waitInPage, [selector, route]);
}

/** Returns the time of a load with an empty cache, and that of a navigation from another page. */
async function measurePage(browser, url, route, selector) {
  const { page, errors } = await openPage(browser, url);
  await page.goto(`/#${route}`, { waitUntil: "commit" });
  const loadMs = await measureWait(page, selector);
  await measureWait(page, ".empty", "/runs/missing");
  const navigationMs = await measureWait(page, selector, route);
  await page.context().close();
  assert.deepEqual(errors, []);
  return { loadMs, navigationMs };
}

/** @param {number[]} times */
function findMedian(times) {
  return Math.round(times.toSorted((a, b) => a - b)[times.length >> 1]);
}

const [dataDirectory, routePattern = ""] = process.argv.slice(2);
const server = await startLargeServer(resolve(dataDirectory));
const browser = await launchBrowser();
for (const [route, selector] of PAGES.filter(([route]) => route.match(routePattern))) {
  const results = [];
  while (results.length < ATTEMPT_COUNT) {
    results.push(await measurePage(browser, server.url, route, selector));
  }
  const loadMs = findMedian(results.map((result) => result.loadMs));
  const navigationMs = findMedian(results.map((result) => result.navigationMs));
  const extent = selector === LOADED_RUN ? ", whole log" : "";
  console.log(`${route}${extent}: ${loadMs} ms to load, ${navigationMs} ms from another page`);
}
await Promise.all([browser.close(), server.close()]);
