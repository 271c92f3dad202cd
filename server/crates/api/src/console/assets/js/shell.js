// The navigation bar.

import { callRpc } from "./api.js";
import { signOut } from "./credential.js";
import { loadInbox } from "./inbox/sources.js";
import { showShortcuts } from "./keys.js";
import { getHomePath, listSections } from "./routes.js";
import { pollServer } from "./schedule.js";
import { toggleTheme } from "./theme.js";
import { createField, openDialog } from "./ui/dialog.js";
import { h } from "./ui/dom.js";
import { createIconButton } from "./ui/icons.js";

/** @import { Caller } from "./types.js" */

const BADGE_INTERVAL_MS = 10_000;

/**
 * Creates a badge with the number of items in the inbox.
 * @param {Caller} caller
 */
function createInboxBadge(caller) {
  const badge = h("span.count", { hidden: true });
  const { signal } = new AbortController();
  const limits = { itemCount: 1, pageCount: 1 };
  pollServer(BADGE_INTERVAL_MS, signal, async () => {
    const inbox = await loadInbox(caller, {}, limits, signal).catch(() => null);
    const text = inbox ? `${inbox.items.length}${inbox.isComplete ? "" : "+"}` : "?";
    Object.assign(badge, { hidden: text === "0", textContent: text });
    badge.title = inbox ? "Waiting" : "The number is unknown";
  });
  return badge;
}

/** @param {Caller} caller */
async function chooseTenant(caller) {
  const tenantOptions = h("datalist", { id: "tenants" });
  const name = h("input", { required: true, list: "tenants", placeholder: caller.tenant });
  openDialog("Switch tenant", [createField("Tenant", name), tenantOptions], {
    label: "Switch",
    submit: () => location.assign(`?${new URLSearchParams({ tenant: name.value.trim() })}`),
  });
  const page = await callRpc("ListTenants", {}).catch(() => null);
  tenantOptions.append(...(page?.tenants ?? []).map((value) => h("option", { value })));
}

/** @param {Caller} caller */
function createAccountControls(caller) {
  const tenant = [h("span.muted", "Tenant"), h("span.value", caller.tenant)];
  return h(
    "div.account",
    caller.any_tenant
      ? h(
          "button.ghost.identity",
          { onclick: () => chooseTenant(caller), title: "Switch tenant" },
          ...tenant,
        )
      : h("span.identity", ...tenant),
    caller.subject &&
      h(
        "span.identity",
        { title: `Scopes: ${caller.scopes.join(", ")}` },
        h("span.muted", "Signed in as"),
        h("span.value", caller.user || caller.subject),
      ),
    createIconButton("theme", "Light or dark", { onclick: toggleTheme, "data-key": "t" }),
    createIconButton("keyboard", "Keyboard shortcuts", { onclick: showShortcuts, "data-key": "?" }),
    caller.subject && createIconButton("exit", "Sign out", { onclick: signOut }),
  );
}

/** @param {Caller} caller */
export function createShell(caller) {
  const links = listSections(caller).map(({ path, label }) =>
    h("a", { href: `#${path}` }, label, path === "/inbox" && createInboxBadge(caller)),
  );
  const header = h(
    "header.bar",
    h(
      "a.brand",
      { href: `#${getHomePath(caller)}`, "aria-label": "runlog" },
      h("img", { src: "icon.svg", alt: "" }),
      h("span", "runlog"),
    ),
    h("nav", { "aria-label": "Pages" }, ...links),
    createAccountControls(caller),
  );
  /** @param {string} path */
  const markActiveLink = (path) => {
    for (const link of links) link.ariaCurrent = `#${path}`.startsWith(link.hash) ? "page" : null;
  };
  return { header, main: h("main", { tabindex: -1 }), markActiveLink };
}
