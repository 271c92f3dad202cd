/** Schemas from any Standard Schema library. */

import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";

export type JsonSchema = Record<string, unknown>;

/** A schema that validates and has a JSON Schema, such as one of Zod or ArkType. */
export type Schema<Input = unknown, Output = Input> = StandardSchemaV1<Input, Output> &
  StandardJSONSchemaV1<Input, Output>;

/** A value does not match its schema. */
export class ValidationError extends TypeError {
  override name = "ValidationError";
}

export function isStandardSchema(schema: object): schema is StandardSchemaV1 {
  return "~standard" in schema;
}

export function buildJsonSchema(subject: string, schema: Schema | JsonSchema): JsonSchema {
  if (!isStandardSchema(schema)) return schema;
  const { vendor, jsonSchema } = schema["~standard"] as Partial<StandardJSONSchemaV1.Props>;
  if (!jsonSchema) {
    throw new TypeError(
      `${subject}: this schema of ${String(vendor)} does not implement Standard JSON Schema; ` +
        "wrap it with its library's converter, such as Valibot's toStandardJsonSchema",
    );
  }
  const converted = { ...jsonSchema.input({ target: "draft-2020-12" }) };
  // Some providers refuse this keyword.
  delete converted.$schema;
  return converted;
}

function formatIssue({ path = [], message }: StandardSchemaV1.Issue): string {
  const keys = path.map((segment) => String(typeof segment === "object" ? segment.key : segment));
  return keys.length > 0 ? `${keys.join(".")}: ${message}` : message;
}

export async function validateValue<Output>(
  schema: StandardSchemaV1<unknown, Output>,
  value: unknown,
): Promise<Output> {
  const result = await schema["~standard"].validate(value);
  if (result.issues) throw new ValidationError(result.issues.map(formatIssue).join("; "));
  return result.value;
}
