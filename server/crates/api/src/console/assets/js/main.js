// Signs the user in, and renders the page for the current route.

import { ApiError, callRpc, connectionEvents } from "./api.js";
import { getToken, removeStoredToken, signOut, watchIdentity } from "./credential.js";
import { listenForKeys } from "./keys.js";
import { loadRenderer, preloadPages } from "./page-loader.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { getCurrentRoute, getHomePath } from "./routes.js";
import { createShell } from "./shell.js";
import { applyTheme } from "./theme.js";
import { h } from "./ui/dom.js";
import { createEmptyState, createErrorState, formatError } from "./ui/notices.js";

/** @import { Caller } from "./types.js" */

/** Long enough for the first page to load its data. */
const PRELOAD_DELAY_MS = 5000;

/** @param {Caller} caller */
function startConsole(caller) {
  const { header, main, markActiveLink } = createShell(caller);
  let pageController = new AbortController();
  const showCurrentRoute = async () => {
    pageController.abort();
    pageController = new AbortController();
    document.querySelector("dialog")?.close();
    const [{ path, query }, { signal }] = [getCurrentRoute(), pageController];
    markActiveLink(path);
    main.replaceChildren(h("div.page", h("p.loading", "Loading…")));
    const renderPage = await loadRenderer(path).catch((error) => () => createErrorState(error));
    if (signal.aborted) return;
    if (!renderPage) return location.replace(`#${getHomePath(caller)}`);
    main.replaceChildren(renderPage({ caller, query, signal }));
    main.focus();
  };
  document.body.replaceChildren(header, main);
  addEventListener("hashchange", showCurrentRoute);
  connectionEvents.addEventListener("unauthenticated", () => location.reload());
  listenForKeys();
  showCurrentRoute();
  setTimeout(preloadPages, PRELOAD_DELAY_MS);
}

/** @param {unknown} error */
function renderUnavailablePage(error) {
  const actions = h(
    "div.actions",
    h("button.primary", { onclick: () => location.reload() }, "Try again"),
    h("button", { onclick: signOut }, "Reset"),
  );
  return h(
    "main",
    createEmptyState("alert", "The console cannot open", formatError(error), actions),
  );
}

applyTheme();
watchIdentity();
// The import overlaps with GetCaller. `showCurrentRoute` reports its error.
loadRenderer(getCurrentRoute().path).catch(() => {});
try {
  startConsole(await callRpc("GetCaller", {}));
} catch (error) {
  if (error instanceof ApiError && error.status === 401) {
    const hasExpired = getToken() !== null;
    if (hasExpired) removeStoredToken();
    document.body.replaceChildren(renderSignInPage(hasExpired, startConsole));
    document.querySelector("input")?.focus();
  } else {
    document.body.replaceChildren(renderUnavailablePage(error));
  }
}
