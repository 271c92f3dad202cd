// Converts between this package's messages and the JSON of the HTTP API. Payloads and maps keep
// their keys.

import { buildInvalidArgumentError } from "./errors.ts";
import { MESSAGES } from "./gen/schema.ts";

interface Field {
  name: string;
  wireName: string;
  /** `plain`, `json`, `bytes`, `timestamp`, or a message's name. */
  kind: string;
}

const fieldsByMessage = new Map<string, Field[]>();

function listFields(messageName: string): Field[] {
  let fields = fieldsByMessage.get(messageName);
  if (!fields) {
    fields = Object.entries(MESSAGES[messageName] ?? {}).map(([wireName, kind]) => {
      const name = wireName.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
      return { name, wireName, kind };
    });
    fieldsByMessage.set(messageName, fields);
  }
  return fields;
}

export function encodeMessage(messageName: string, message: unknown): object {
  if (typeof message !== "object" || message === null) {
    throw buildInvalidArgumentError(`${messageName} must be an object, not ${typeof message}`);
  }
  const fields = listFields(messageName);
  const encoded: Record<string, unknown> = {};
  for (const [name, value] of Object.entries(message)) {
    if (value === undefined) continue;
    const field = fields.find((field) => field.name === name);
    if (!field) {
      const names = fields.map((field) => field.name).join(", ");
      throw buildInvalidArgumentError(`${messageName} has no field "${name}", only: ${names}`);
    }
    encoded[field.wireName] = encodeValue(field, value);
  }
  return encoded;
}

function encodeValue(field: Field, value: unknown): unknown {
  if (field.kind === "json" || value === null) return value;
  if (Array.isArray(value)) return value.map((item) => encodeValue(field, item));
  // JSON would turn these into null, which leaves a limit or a filter unset.
  if ((typeof value === "number" || value instanceof Date) && !Number.isFinite(Number(value))) {
    throw buildInvalidArgumentError(`${field.name} must be finite, and is ${String(value)}`);
  }
  if (value instanceof Date) return value.toISOString();
  return field.kind in MESSAGES ? encodeMessage(field.kind, value) : value;
}

/** Omits the fields that only a newer server knows. */
export function decodeMessage(messageName: string, message: unknown): unknown {
  const decoded: Record<string, unknown> = {};
  for (const { name, wireName, kind } of listFields(messageName)) {
    const value = (message as Record<string, unknown>)[wireName];
    if (value !== undefined) decoded[name] = decodeValue(kind, value);
  }
  return decoded;
}

function decodeValue(kind: string, value: unknown): unknown {
  if (kind === "json" || kind === "plain") return value;
  if (Array.isArray(value)) return value.map((item) => decodeValue(kind, item));
  if (kind === "timestamp") return new Date(value as string);
  if (kind === "bytes") return Uint8Array.fromBase64(value as string);
  return decodeMessage(kind, value);
}
