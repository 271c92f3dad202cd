// Runs two steps on the embedded store, and never closes its app.

import { App } from "../../src/index.ts";
import { performEffect } from "./effects.ts";

const app = new App();
const pipeline = app.function("pipeline", async (ctx) => {
  const results = [];
  for (const name of ["reserve", "ship"]) {
    results.push(
      await ctx.step(name, () => performEffect(name)).catch((error: Error) => error.name),
    );
  }
  return results.join();
});
console.log((await app.run(pipeline, {}, { runId: "only" })).text);
