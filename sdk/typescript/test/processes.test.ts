import assert from "node:assert/strict";
import { describe, test } from "node:test";

import { App } from "../src/index.ts";
import { type Program, waitUntil, Workspace } from "./program.ts";

async function startUntilStep(workspace: Workspace): Promise<Program> {
  workspace.writeFile("hold-reserve");
  const program = workspace.startProgram("pipeline.ts");
  await waitUntil(() => workspace.readEffects().length > 0);
  return program;
}

async function interruptProgram({ child }: Program): Promise<void> {
  let stderr = "";
  child.stderr?.on("data", (chunk) => (stderr += String(chunk)));
  child.kill("SIGINT");
  await waitUntil(() => stderr.includes("calls in flight"));
}

describe("a program on the embedded store", { concurrency: true }, () => {
  test("drains on ctrl-c, and continues its run when it is run again", async () => {
    await using workspace = new Workspace();
    const program = await startUntilStep(workspace);
    await interruptProgram(program);
    await using observer = new App({ data: `${workspace.directory}/.runlog` });
    await waitUntil(async () =>
      (await Array.fromAsync(observer.client.listWorkers())).some(
        (worker) => worker.leases && !worker.accepting,
      ),
    );
    await observer.close();
    workspace.removeFile("hold-reserve");
    assert.equal((await program.result).status, "SIGINT");
    assert.deepEqual(workspace.readEffects(), ["reserve"]);

    const expected = { status: 0, stdout: "reserve done,ship done\n", stderr: "" };
    assert.deepEqual(await workspace.startProgram("pipeline.ts").result, expected);
  });

  test("stops on a second ctrl-c, and does not repeat the step in flight", async () => {
    await using workspace = new Workspace();
    const program = await startUntilStep(workspace);
    await interruptProgram(program);
    program.child.kill("SIGINT");
    assert.equal((await program.result).status, "SIGINT");

    const { stdout } = await workspace.startProgram("pipeline.ts").result;
    assert.equal(stdout, "OutcomeUnknownError,ship done\n");
    assert.deepEqual(workspace.readEffects(), ["reserve", "ship"]);
  });

  test("reports an invalid configuration", async () => {
    await using workspace = new Workspace();
    workspace.writeFile("runlog.yaml", "provider: {}");
    const { status, stderr } = await workspace.startProgram("pipeline.ts").result;
    assert.equal(status, 1);
    assert.match(stderr, /RunlogError: .*provider/s);
  });
});
