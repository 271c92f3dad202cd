import assert from "node:assert/strict";
import { test } from "node:test";

import type { v1 } from "../../src/client/index.ts";
import { TokenDecoder } from "../../src/client/tokens.ts";

/** Decodes `steps`, each a preview at an offset or else a delta event. `!` stands for a reset. */
function decodeSteps(steps: [offset: number | undefined, text: string][]): string[] {
  const decoder = new TokenDecoder();
  const tokens = steps.flatMap(([offset, text]) => {
    const data = { request: "r", attempt: 1, text };
    const event = { id: "d", type: "aaa.llm.delta", data } as unknown as v1.Event;
    return offset === undefined
      ? [...decoder.decodeEvent(event)]
      : [...decoder.decodePreview({ ...data, kind: "text", offset, callIndex: 0, tool: "" })];
  });
  return tokens.map(({ kind, text }) => (kind === "reset" ? "!" : text));
}

test("a preview's offset counts UTF-8 bytes after the logged text", () => {
  const texts = decodeSteps([
    [0, "🙂a"],
    [5, "éb"],
    [undefined, "🙂a"],
    [3, "c"],
    // After a reconnection, previews start at the logged text again.
    [0, "é"],
    [2, "bcd"],
    [undefined, "ébcde"],
  ]);
  assert.deepEqual(texts, ["🙂a", "éb", "c", "d", "e"]);
});

test("logged text replaces a preview that differs", () => {
  const texts = decodeSteps([
    [undefined, "a"],
    [0, "lost"],
    [undefined, "b"],
    [0, "c"],
  ]);
  assert.deepEqual(texts, ["a", "lost", "!", "ab", "c"]);
});
