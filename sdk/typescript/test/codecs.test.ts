import assert from "node:assert/strict";
import { test } from "node:test";

import { encodeError, ErrorDecoder, type LoggedError } from "../src/error-codec.ts";
import { OutcomeUnknownError, ToolError } from "../src/index.ts";
import { dumpJson } from "../src/json.ts";
import { decodeValue, encodeValue } from "../src/value-codec.ts";

class PaymentError extends RangeError {
  code = "declined";
  request = { authorization: "secret" };
}

function restoreError(error: unknown, errorClasses: (typeof PaymentError)[] = []): Error {
  const logged = JSON.parse(dumpJson(encodeError(error))) as LoggedError;
  return new ErrorDecoder(errorClasses).decodeCallError(logged);
}

test("a step's result keeps its built-in types", () => {
  const values = [
    ...[undefined, null, "é", 1.5, NaN, -Infinity, 2n ** 70n, new Date(5), [undefined]],
    ...[new URL("https://example.com/a"), Uint8Array.of(1, 255), Buffer.from("ab")],
    new Map<unknown, unknown>([[1, new Set([new Date(0), { $js: "Date", value: 1n }])]]),
    JSON.parse('{"__proto__": {"polluted": true}}'),
  ];
  for (const value of [...values, values, { values }]) {
    assert.deepEqual(decodeValue(JSON.parse(encodeValue(value))), value);
  }
  assert.equal(encodeValue({ a: [1, "b", null], c: undefined }), '{"a":[1,"b",null]}');
  assert.throws(() => encodeValue(new Response("text")), /a Response cannot be logged/);
});

test("JSON keeps collections and big integers, and has no lone surrogate", () => {
  assert.equal(
    dumpJson([new Map([["a", new Set([1])]]), 2n ** 64n]),
    '[{"a":[1]},18446744073709551616]',
  );
  assert.deepEqual(JSON.parse(dumpJson(["😀".slice(0, 1), "\\ud83d", "😀"])), [
    "\ufffd",
    "\\ud83d",
    "😀",
  ]);
});

test("an error keeps its stack, cause and primitive properties", () => {
  const original = new PaymentError("no funds", { cause: new TypeError("reset") });
  const restored = restoreError(original, [PaymentError]);
  assert.ok(restored instanceof PaymentError && Error.isError(restored));
  assert.deepEqual([restored.message, restored.stack], [original.message, original.stack]);
  assert.deepEqual({ ...restored }, { code: "declined" });
  assert.ok(restored.cause instanceof TypeError);
  assert.equal(restoreError(original).constructor, RangeError);
});

test("any thrown value can be logged within the limit of details", () => {
  const cyclic = Object.assign(new Error("cyclic"), { large: "é".repeat(5000), small: 1 });
  cyclic.cause = cyclic;
  const abortError = AbortSignal.abort().reason as Error;
  for (const thrown of [cyclic, "text", undefined, { a: 1 }, abortError]) {
    assert.ok(Buffer.byteLength(dumpJson(encodeError(thrown).details)) <= 8192);
  }
  assert.deepEqual({ ...restoreError(cyclic) }, { small: 1 });
  assert.equal(restoreError("text").message, "text");
  assert.equal(restoreError(abortError).name, "AbortError");
});

test("an error from the server or another language is a ToolError", () => {
  const decoder = new ErrorDecoder([]);
  const unknown = decoder.decodeCallError({ type: "OutcomeUnknown", message: "lost" });
  assert.ok(unknown instanceof OutcomeUnknownError);
  const foreign = decoder.decodeCallError({
    type: "KeyError",
    message: "a",
    details: { class: "x" },
  });
  assert.ok(foreign instanceof ToolError);
  assert.equal(foreign.type, "KeyError");
});
