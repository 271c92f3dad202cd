/** Serializes values for the log. */

/** An escaped backslash, or a lone surrogate, which `JSON.stringify` alone writes as `\udXXX`. */
const SURROGATE_ESCAPE = /\\\\|\\ud[89a-f][0-9a-f]{2}/g;

export type Replacer = (this: Record<string, unknown>, key: string, value: unknown) => unknown;

/** `JSON.stringify` would turn a collection into `{}`, and throw for a bigint. */
function replaceNonJsonValue(_key: string, value: unknown): unknown {
  if (typeof value === "bigint") {
    return (JSON as unknown as { rawJSON(text: string): unknown }).rawJSON(String(value));
  }
  if (value instanceof Map) return Object.fromEntries(value);
  return value instanceof Set ? [...value] : value;
}

/**
 * A lone surrogate, as from slicing a string, is not UTF-8 and becomes U+FFFD. For plain JSON, a
 * `replacer` of `null` is several times faster.
 */
export function dumpJson(value: unknown, replacer: Replacer | null = replaceNonJsonValue): string {
  const text = (JSON.stringify(value, replacer ?? undefined) as string | undefined) ?? "null";
  if (!text.includes("\\ud")) return text;
  return text.replace(SURROGATE_ESCAPE, (escape) => (escape === "\\\\" ? escape : "\ufffd"));
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}
