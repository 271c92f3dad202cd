/**
 * The logged form of a step's result. Plain JSON is logged as it is, and the built-in types that
 * JSON lacks as `{"$js": TYPE, "value": ...}`.
 */

import { dumpJson, isRecord } from "./json.ts";

const TYPE_KEY = "$js";

function tagValue(original: unknown): [type: string, value: unknown] | undefined {
  switch (typeof original) {
    case "bigint":
      return ["BigInt", String(original)];
    case "number":
      return Number.isFinite(original) ? undefined : ["Number", String(original)];
    case "object":
      break;
    default:
      return undefined;
  }
  if (original instanceof Date) return ["Date", original.toJSON()];
  if (original instanceof URL) return ["URL", original.href];
  if (original instanceof Map) return ["Map", [...original]];
  if (original instanceof Set) return ["Set", [...original]];
  if (original instanceof Uint8Array) {
    return [Buffer.isBuffer(original) ? "Buffer" : "Uint8Array", original.toBase64()];
  }
  if (original instanceof Response || original instanceof Promise) {
    // JSON would have none of its content.
    throw new TypeError(`a ${original.constructor.name} cannot be logged: return its content`);
  }
  return undefined;
}

function replaceValue(this: Record<string, unknown>, key: string, value: unknown): unknown {
  // `value` is what `toJSON` has made of the original.
  let tagged = tagValue(this[key]);
  if (!tagged && isRecord(value) && Object.hasOwn(value, TYPE_KEY)) {
    tagged = ["Object", Object.entries(value)];
  }
  if (value === undefined && (key === "" || Array.isArray(this))) tagged = ["undefined", null];
  return tagged ? { [TYPE_KEY]: tagged[0], value: tagged[1] } : value;
}

/** Returns JSON text. */
export function encodeValue(value: unknown): string {
  return dumpJson(value, typeof value === "string" ? null : replaceValue);
}

function restoreValue(type: unknown, value: unknown): unknown {
  const text = value as string;
  switch (type) {
    case "undefined":
      return undefined;
    case "BigInt":
      return BigInt(text);
    case "Number":
      return Number(text);
    case "Date":
      return new Date(value === null ? NaN : text);
    case "URL":
      return new URL(text);
    case "Map":
      return new Map(value as [unknown, unknown][]);
    case "Set":
      return new Set(value as unknown[]);
    case "Buffer":
      return Buffer.from(text, "base64");
    case "Uint8Array":
      return Uint8Array.fromBase64(text);
    case "Object":
      return Object.fromEntries(value as [string, unknown][]);
    default:
      throw new TypeError(`the logged type ${JSON.stringify(type)} is unknown`);
  }
}

/** `encoded` is parsed JSON, which is modified in place. */
export function decodeValue(encoded: unknown): unknown {
  if (typeof encoded !== "object" || encoded === null) return encoded;
  const fields = encoded as Record<string, unknown>;
  for (const key of Object.keys(fields)) fields[key] = decodeValue(fields[key]);
  return Object.hasOwn(fields, TYPE_KEY) ? restoreValue(fields[TYPE_KEY], fields.value) : fields;
}
