// Launches the Chromium executable in the environment variable CHROMIUM.

import { fileURLToPath } from "node:url";

import { chromium } from "playwright-core";

/** Long enough for a loaded machine. A test that reaches it has hung. */
export const TIMEOUT_MS = Number(process.env.BROWSER_TIMEOUT_MS ?? 60_000);
const ASSETS_URL = new URL("../../server/crates/api/src/console/assets/", import.meta.url);

/** This list replaces Playwright's, so it repeats the features that use the network. */
const DISABLED_FEATURES = [
  ...["AimEnabled", "HttpsFirstBalancedModeAutoEnable", "HttpsUpgrades", "LensOverlay"],
  ...["MediaRouter", "NetworkTimeServiceQuerying", "OptimizationHints", "PreconnectToSearch"],
  ...["AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose", "PaintHolding"],
  // The browser's own interface starts two more processes for each window, which double a test's cost.
  ...["InitialWebUI", "PreloadTopChromeWebUI", "SpareRendererForSitePerProcess"],
  ...["WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup", "WebUIOmniboxPopup", "WebUIReloadButton"],
];

export function launchBrowser() {
  const args = ["--disable-quic", "--disable-gpu", "--disable-software-rasterizer"];
  args.push(`--disable-features=${DISABLED_FEATURES}`);
  return chromium.launch({ executablePath: process.env.CHROMIUM, args });
}

/**
 * Replaces the embedded assets with the files on disk, so that an edit needs no Rust build.
 * @param {import("playwright-core").BrowserContext} context
 */
async function serveAssetsFromDisk(context) {
  const assetPattern = /(?:\b(?:js|css)\/[\w/-]+\.(?:js|css))$/;
  const resolvePath = (/** @type {string} */ name) => fileURLToPath(new URL(name, ASSETS_URL));
  await context.route(assetPattern, (route) =>
    route.fulfill({ path: resolvePath(assetPattern.exec(route.request().url())[0]) }),
  );
  await context.route(
    (url) => url.pathname.endsWith("/"),
    // The server's response has the Content-Security-Policy.
    async (route) => {
      const policy = (await route.fetch()).headers()["content-security-policy"];
      const headers = { "content-security-policy": policy };
      await route.fulfill({ headers, path: resolvePath("index.html") });
    },
  );
}

/**
 * Opens a page in a new profile, and collects the errors of that profile's pages: exceptions,
 * Content-Security-Policy violations, and requests outside `baseUrl`.
 * @param {import("playwright-core").Browser} browser
 * @param {string} baseUrl
 */
export async function openPage(browser, baseUrl) {
  const context = await browser.newContext({
    viewport: { width: 1440, height: 900 },
    baseURL: baseUrl,
    ignoreHTTPSErrors: true,
    reducedMotion: "reduce",
  });
  const urlPrefix = new URL(baseUrl).href;
  /** @type {string[]} */
  const errors = [];
  context.setDefaultTimeout(TIMEOUT_MS);
  context.on("weberror", (webError) => errors.push(String(webError.error().stack)));
  context.on("console", (message) => {
    if (/Content Security Policy|Trusted/.test(message.text())) errors.push(message.text());
  });
  context.on("request", (request) => {
    if (!request.url().startsWith(urlPrefix)) errors.push(`a request to ${request.url()}`);
  });
  if (process.env.ASSETS_FROM_DISK) await serveAssetsFromDisk(context);
  return { page: await context.newPage(), errors };
}
