import { appendFileSync, existsSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

/** Appends `name` to the file `effects`, and waits while the file `hold-NAME` exists. */
export async function performEffect(name: string): Promise<string> {
  appendFileSync("effects", `${name}\n`);
  while (existsSync(`hold-${name}`)) await setTimeout(20);
  return `${name} done`;
}
