// The tests that need a server with authentication.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { after } from "node:test";

import { openPage } from "./browser.js";
import {
  assertAccessible,
  assertAccessibleIfEnabled,
  browser,
  getButton,
  OPT_IN_SKIP,
  startConfiguredServer,
  testInBrowser,
  waitForText,
} from "./harness.js";
import { createClient, getCard, PAYMENT_TOOLS } from "./tenant.js";

const LONG_NAME = "the-key-of-the-european-refunds-on-call-rotation";
const SCOPES_BY_KEY = {
  ann: ["read", "approve"],
  bob: ["read", "approve"],
  approver: ["approve"],
  [LONG_NAME]: ["read", "approve", "run", "define", "admin"],
};

let server;
const { startCall, waitForApproval, waitForRun } = createClient((rpc, request) =>
  server.callRpc(rpc, request, { authorization: `Bearer rlk_${LONG_NAME}` }),
);

async function getBaseUrl() {
  const keys = Object.entries(SCOPES_BY_KEY).map(([name, scopes]) => {
    const sha256 = createHash("sha256").update(`rlk_${name}`).digest("hex");
    return [name, { sha256, tenant: "acme", scopes }];
  });
  const config = { auth: { keys: Object.fromEntries(keys) }, tools: PAYMENT_TOOLS };
  server ??= await startConfiguredServer(config, [{ text: "Hello." }]);
  return server.url;
}

after(() => server?.close());

const testWithAuthentication = (name, body, skip) =>
  testInBrowser(name, body, { getBaseUrl, skip });

async function signIn(page, name, { isPersistent = false } = {}) {
  await page.getByLabel("Stay signed in").setChecked(isPersistent);
  await page.getByLabel("Key or token").fill(`rlk_${name}`);
  await page.keyboard.press("Enter");
}

testWithAuthentication("signing in takes a key, which stays out of every URL", async (page) => {
  const urls = [];
  page.on("request", (request) => urls.push(request.url()));
  await page.goto("/#/workers");
  await signIn(page, "wrong");
  await waitForText(page, "That key or token is unknown or has expired.");
  await assertAccessibleIfEnabled(page, "sign-in");
  await signIn(page, "ann");
  await waitForText(page, "No access");
  await page.reload();
  await waitForText(page, "No access");
  assert.doesNotMatch([page.url(), ...urls].join(), /rlk_/);
  await getButton(page, "Sign out").click();
  await waitForText(page, "Sign in to runlog");
  assert.equal(await page.evaluate(() => sessionStorage.length + localStorage.length), 0);
});

testWithAuthentication("signing out resets every tab", async (page) => {
  const otherTab = await page.context().newPage();
  await page.goto("/#/inbox");
  await signIn(page, "ann", { isPersistent: true });
  await waitForText(page, "Nothing is waiting");
  await otherTab.goto("/#/inbox");
  await waitForText(otherTab.getByRole("banner"), "ann");
  await getButton(page, "Sign out").click();
  await waitForText(otherTab, "Sign in to runlog");
  await signIn(page, "bob", { isPersistent: true });
  await waitForText(otherTab.getByRole("banner"), "bob");
});

testWithAuthentication(
  "signing out removes the keys that other tabs keep",
  async (page) => {
    const otherTab = await page.context().newPage();
    for (const tab of [page, otherTab]) {
      await tab.goto("/#/inbox");
      await waitForText(tab, "Sign in to runlog");
    }
    await Promise.all([page.waitForEvent("load"), signIn(otherTab, "ann")]);
    await waitForText(otherTab.getByRole("banner"), "ann");
    await signIn(page, "ann");
    await getButton(page, "Sign out").click();
    await waitForText(otherTab, "Sign in to runlog");
    assert.equal(await otherTab.evaluate(() => sessionStorage.length + localStorage.length), 0);
  },
  OPT_IN_SKIP,
);

testWithAuthentication("the second of two approvers sees who decided", async (page, t) => {
  const { page: bobsPage } = await openPage(browser, server.url);
  t.after(() => bobsPage.context().close());
  for (const run_id of ["contested", "denied-twice"]) {
    await startCall(run_id);
    await waitForApproval(run_id);
  }
  for (const [userPage, name] of [
    [page, "ann"],
    [bobsPage, "bob"],
  ]) {
    await userPage.goto("/#/inbox");
    await signIn(userPage, name);
  }
  const startDenial = async (userPage, run_id, reason) => {
    await getButton(getCard(userPage, run_id), "Deny").click();
    await userPage.getByLabel("Reason").fill(reason);
  };

  await startDenial(bobsPage, "contested", "too much");
  await getButton(getCard(page, "contested"), "Grant").click();
  await waitForText(getCard(page, "contested"), "Granted by ann");
  await getButton(bobsPage, "Deny the call").click();
  await waitForText(getCard(bobsPage, "contested"), "Granted by ann");

  await startDenial(bobsPage, "denied-twice", "a duplicate");
  await startDenial(page, "denied-twice", "fraud");
  await getButton(page, "Deny the call").click();
  await waitForText(getCard(page, "denied-twice"), "Denied by ann");
  await getButton(bobsPage, "Deny the call").click();
  await waitForText(getCard(bobsPage, "denied-twice"), "fraud");
  await waitForText(bobsPage, "This call was denied already by ann. Your reason was not recorded.");
  // Several polls have completed since the first conflict.
  assert.match(await getCard(bobsPage, "contested").innerText(), /Your decision was not recorded/);
  await assertAccessibleIfEnabled(bobsPage, "inbox-conflict");
});

testWithAuthentication("a key with only `approve` sees what it approves", async (page) => {
  const input = { memo: `Pay Carol. ${"x".repeat(1_100_000)}` };
  await startCall("large", { input }, { args: { memo: "${input.memo}" } });
  await page.goto("/");
  await signIn(page, "approver");
  await page.waitForURL(/#\/inbox/);
  const card = getCard(page, "large");
  assert.equal(await getButton(card, "Grant").isDisabled(), true);
  assert.equal(await page.getByRole("navigation").getByRole("link").count(), 1);
  await getButton(card, "Load it").click();
  await card.getByText(/Pay Carol/).waitFor();
  await getButton(card, "Deny").click();
  await getButton(page, "Deny the call").click();
  await waitForText(card, "Denied by approver");
  assert.equal((await waitForRun("large")).status, "failed");
});

testWithAuthentication("a phone shows Grant and Sign out beside long names", async (page) => {
  const run_id = "0123456789abcdef".repeat(4);
  await startCall(run_id);
  await page.setViewportSize({ width: 390, height: 844 });
  await page.goto("/#/inbox");
  await signIn(page, LONG_NAME);
  for (const route of ["/inbox", `/runs/${run_id}`]) {
    await page.goto(`/#${route}`);
    await page.getByRole("heading", { name: route === "/inbox" ? "Inbox" : run_id }).waitFor();
    for (const name of ["Grant", "Sign out"]) {
      const { x, width } = await getButton(page, name).boundingBox();
      assert.ok(x >= 0 && x + width <= 390, `${name} ends at ${x + width} px on ${route}`);
    }
    await assertAccessible(page, route === "/inbox" ? "long-inbox" : "long-run");
  }
  await getButton(page, "Grant").click();
  assert.equal((await waitForRun(run_id)).status, "success");
});
