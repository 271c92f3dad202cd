// Tests the chat routes with the real `useChat`, on a build of examples/chat.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { after, before, test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { isDeepStrictEqual } from "node:util";

import { build } from "../../examples/chat/node_modules/vite/dist/node/index.js";
import { launchBrowser, openPage, TIMEOUT_MS } from "./browser.js";
import { startMockModel, startServer } from "./fixtures.js";

const EXAMPLE_URL = new URL("../../examples/chat/", import.meta.url);
const MEDIA_TYPES = { html: "text/html", js: "text/javascript", css: "text/css" };

let browser, server, model, pageOrigin, exampleAgent;
/** The built page's files, by path. */
const assets = new Map();

before(async () => {
  const pageServer = createServer((request, response) => {
    const path = request.url.split("?")[0].slice(1) || "index.html";
    response.setHeader("content-type", MEDIA_TYPES[path.split(".").at(-1)]).end(assets.get(path));
  });
  await once(pageServer.listen(0, "127.0.0.1").unref(), "listening");
  pageOrigin = `http://127.0.0.1:${pageServer.address().port}`;
  model = await startMockModel();

  const readExampleFile = (name) => readFile(new URL(name, EXAMPLE_URL), "utf8");
  exampleAgent = await readExampleFile("support.yaml");
  const config = (await readExampleFile("runlog.yaml"))
    .replace("http://localhost:5173", pageOrigin)
    .replace("providers:", `providers:\n  mock: {api: openai-chat, base_url: "${model.url}"}`)
    .replace("agents: [support.yaml]", "");
  const files = { "runlog.yaml": config, "replies.yaml": await readExampleFile("replies.yaml") };
  [browser, server] = await Promise.all([launchBrowser(), startServer(files)]);

  process.env.VITE_RUNLOG_URL = server.url;
  const root = fileURLToPath(EXAMPLE_URL);
  const { output } = await build({ root, logLevel: "error", build: { write: false } });
  for (const file of output) assets.set(file.fileName, file.code ?? file.source);
});

after(() => Promise.all([browser?.close(), server?.close()]));

/**
 * Runs `body` in a new chat, and fails on any error in the page.
 * @param {string} name
 * @param {string} modelName
 * @param {(page: import("playwright-core").Page) => Promise<void>} body
 */
function testChat(name, modelName, body) {
  test(name, { timeout: 3 * TIMEOUT_MS }, async () => {
    const definition = exampleAgent.replace("demo/scripted", modelName);
    await server.callRpc("PutAgent", { definition });
    const { page, errors } = await openPage(browser, pageOrigin);
    try {
      await page.goto("/");
      await body(page);
    } finally {
      await page.context().close();
    }
    const isExpected = (error) => error.startsWith(`a request to ${server.url}/v1/`);
    assert.deepEqual(
      errors.filter((error) => !isExpected(error)),
      [],
    );
  });
}

function clickButton(page, name) {
  return page.getByRole("button", { name, exact: true }).click();
}

async function sendMessage(page, text) {
  await page.getByLabel("Message").fill(text);
  await clickButton(page, "Send");
}

/** Waits until the page has exactly these messages, each as the texts of its parts. */
async function waitForMessages(page, expected) {
  const deadline = Date.now() + TIMEOUT_MS;
  const readMessages = () =>
    page.$$eval("article", (articles) =>
      articles.map((article) => [...article.children].map((part) => part.textContent)),
    );
  let messages;
  while (!isDeepStrictEqual((messages = await readMessages()), expected) && Date.now() < deadline) {
    await setTimeout(50);
  }
  assert.deepEqual(messages, expected);
}

/** Waits for the turn's end, and checks that a reload shows the same messages. */
async function assertFinalMessages(page, expected) {
  await waitForMessages(page, expected);
  await page.getByRole("button", { name: "Stop" }).waitFor({ state: "detached" });
  await waitForMessages(page, expected);
  await Promise.all([page.waitForEvent("requestfinished", isStreamRequest), page.reload()]);
  await waitForMessages(page, expected);
  assert.equal(await page.getByRole("alert").count(), 0);
}

function isStreamRequest(request) {
  return request.url().endsWith("/stream");
}

testChat("a reply survives a reload, a failed attempt and a kill", "mock/m", async (page) => {
  await sendMessage(page, "Count");
  let reply = await model.waitForRequest();
  reply.sendText("One, ");
  reply.sendText("två, ");
  await waitForMessages(page, [["Count"], ["One, två, "]]);
  await page.reload();
  await waitForMessages(page, [["Count"], ["One, två, "]]);
  reply.sendText("<b>three</b>");
  await waitForMessages(page, [["Count"], ["One, två, <b>three</b>"]]);
  reply.sendText(".");
  reply.finish();
  const firstTurn = [["Count"], ["One, två, <b>three</b>."]];
  await assertFinalMessages(page, firstTurn);

  await sendMessage(page, "Again");
  reply = await model.waitForRequest();
  reply.sendText("A failed attempt");
  await waitForMessages(page, [...firstTurn, ["Again"], ["A failed attempt"]]);
  reply.disconnect();
  await waitForMessages(page, [...firstTurn, ["Again"], []]);
  reply = await model.waitForRequest();
  reply.sendText("A lost attempt");
  await waitForMessages(page, [...firstTurn, ["Again"], ["A lost attempt"]]);
  await server.kill();
  await page.getByText("Reconnecting…").waitFor();
  await server.restart();
  reply = await model.waitForRequest();
  reply.sendText("Four, ");
  await waitForMessages(page, [...firstTurn, ["Again"], ["Four, "]]);
  reply.sendText("five.");
  reply.finish();
  await assertFinalMessages(page, [...firstTurn, ["Again"], ["Four, five."]]);
});

testChat("the user answers, approves, denies and stops", "demo/scripted", async (page) => {
  const request = ["I want a refund"];
  const buildReply = (order, ...parts) => [
    "I can help with that.",
    `Which order?${order}`,
    `refund{"order":"${order}"}${parts[0]}`,
    ...parts.slice(1),
  ];
  await sendMessage(page, request[0]);
  await clickButton(page, "A1");
  await waitForMessages(page, [request, buildReply("A1", "ApproveDeny")]);
  await Promise.all([page.waitForEvent("requestfinished", isStreamRequest), page.reload()]);
  await clickButton(page, "Approve");
  const messages = [request, buildReply("A1", '"refunded"', "The refund is on its way.")];
  await waitForMessages(page, messages);

  await sendMessage(page, request[0]);
  await page.getByLabel("Your answer").fill("B2");
  await clickButton(page, "Answer");
  await clickButton(page, "Deny");
  messages.push(request, buildReply("B2", "Denied", "I have left the order as it is."));
  await waitForMessages(page, messages);

  await sendMessage(page, request[0]);
  await clickButton(page, "A1");
  await waitForMessages(page, [...messages, request, buildReply("A1", "ApproveDeny")]);
  await clickButton(page, "Stop");
  messages.push(request, buildReply("A1", "the run ended before the call had a result"));
  await assertFinalMessages(page, messages);
});
