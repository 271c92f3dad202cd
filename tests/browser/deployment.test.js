// The console behind a TLS proxy, and on a cluster.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { request as sendHttpRequest } from "node:http";
import { createSecureServer } from "node:http2";

import { startServer } from "./fixtures.js";
import { getButton, model, server, testInBrowser, waitForText } from "./harness.js";
import { createTenant } from "./tenant.js";

const PATH_PREFIX = "/ops/runlog";
const HOP_BY_HOP_HEADERS = ["connection", "keep-alive", "transfer-encoding"];
const { TEST_CLUSTER_FILE } = process.env;

/** Returns a private key and a self-signed certificate, in one PEM text. */
function createCertificate() {
  const options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost";
  return execFileSync("openssl", ["req", ...options.split(" "), "-keyout", "-"], { stdio: "pipe" });
}

/** Serves the shared server under `PATH_PREFIX`, over HTTP/2 and TLS, and returns its URL. */
async function startTlsProxy(t) {
  const filterHeaders = (headers) =>
    Object.fromEntries(
      Object.entries(headers).filter(
        ([name]) => !/^:/.test(name) && !HOP_BY_HOP_HEADERS.includes(name),
      ),
    );
  const pem = createCertificate();
  const proxy = createSecureServer(
    { key: pem, cert: pem, allowHTTP1: true },
    (request, response) => {
      if (!request.url.startsWith(`${PATH_PREFIX}/`)) return response.writeHead(404).end();
      const url = server.url + request.url.slice(PATH_PREFIX.length);
      const headers = { ...filterHeaders(request.headers), "x-forwarded-proto": "https" };
      const upstream = sendHttpRequest(url, { method: request.method, headers }, (received) =>
        received.pipe(response.writeHead(received.statusCode, filterHeaders(received.headers))),
      );
      upstream.on("error", () => response.destroy());
      response.on("close", () => upstream.destroy());
      request.pipe(upstream);
    },
  );
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  t.after(() => void proxy.close());
  return `https://127.0.0.1:${proxy.address().port}${PATH_PREFIX}/`;
}

testInBrowser(
  "a reply streams and a call is granted behind a TLS proxy with a path prefix",
  async (page) => {
    const { startCall, startRun, waitForRun } = createTenant("proxied");
    const agent = { name: "teller", model: "mock/one", stream: true };
    await startRun("story", agent, { input: { task: "Tell it." } });
    const reply = await model.waitForRequest();
    await page.goto("./?tenant=proxied#/runs/story");
    reply.sendText("Once upon");
    await waitForText(page, "Once upon");
    reply.finish();
    await startCall("refund");
    await page.getByRole("link", { name: "Inbox" }).click();
    await getButton(page, "Grant").click();
    await waitForText(page, "Granted");
    assert.equal((await waitForRun("refund")).status, "success");
  },
  { getBaseUrl: startTlsProxy },
);

let clusterServers;

async function startCluster(t) {
  const variables = { RUNLOG_FDB: TEST_CLUSTER_FILE, RUNLOG_FDB_PREFIX: `console-${randomUUID()}` };
  clusterServers = await Promise.all(
    [1, 2].map(() => startServer({ "runlog.yaml": {} }, variables)),
  );
  t.after(() => Promise.all(clusterServers.map(({ close }) => close())));
  return clusterServers[0].url;
}

testInBrowser(
  "Workers lists the workers of both servers of a cluster",
  async (page) => {
    for (const [index, name] of ["local", "remote"].entries()) {
      const hello = { worker_id: name, tools: [{ name: `${name}_tool` }] };
      // The worker stays connected until its server stops, which fails this request.
      clusterServers[index].callRpc("AcquireTask", { hello, wait_ms: 60_000 }).catch(() => {});
    }
    await page.goto("/#/workers");
    const serverIds = new Set();
    for (const name of ["local", "remote"]) {
      const row = page.getByRole("row", { name: new RegExp(`^${name} .*Ready`) });
      serverIds.add(await row.getByRole("cell").nth(1).innerText());
      await page.getByRole("row", { name: new RegExp(`^${name}_tool .*1 worker`) }).waitFor();
    }
    assert.equal(serverIds.size, 2);
  },
  { getBaseUrl: startCluster, skip: !TEST_CLUSTER_FILE && "TEST_CLUSTER_FILE is not set" },
);
