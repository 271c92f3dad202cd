// A durable function: `node onboarding.ts`. Kill it at any moment, and run it again.

import { randomInt } from "node:crypto";

import { App, TimeoutError } from "runlog";
import { z } from "zod";

const app = new App();

function createAccount({ email }: { email: string }): number {
  console.log(`Creating an account for ${email}`);
  return randomInt(10_000);
}

function provisionService({ service, account }: { service: string; account: number }): void {
  console.log(`Provisioning ${service} for account ${account}`);
}

const input = z.object({ email: z.email() });
const onboard = app.function("onboard", { input }, async (ctx, { email }) => {
  const account = await ctx.step("create_account", createAccount, { arguments: { email } });
  await Promise.all(
    ["mail", "storage"].map((service) =>
      ctx.step("provision", provisionService, { arguments: { service, account } }),
    ),
  );
  let prompt = `Write a welcome for ${email}.`;
  try {
    // Send it with `npx runlog signal onboard-ann acme.profile_completed`. Three days would work
    // as well as 2 s: a run that waits needs no process.
    await ctx.withTimeout(2000, () => ctx.signal("acme.profile_completed"));
  } catch (error) {
    if (!(error instanceof TimeoutError)) throw error;
    prompt = `Write a welcome that reminds ${email} to complete the profile.`;
  }
  return (await ctx.ask(prompt, { model: "demo/any" })).text;
});

const outcome = await app.run(onboard, { email: "ann@example.com" }, { runId: "onboard-ann" });
console.log(outcome.unwrap());
