/** Checks the options that callers pass. A program that Node.js runs directly has no type check. */

/** A misspelled `requiresApproval` must not be ignored. */
export function checkOptionNames(subject: string, options: object, names: readonly string[]): void {
  for (const name in options) {
    if (!names.includes(name)) {
      throw new TypeError(`${subject} has no option "${name}": expected ${names.join(", ")}`);
    }
  }
}

export function checkFunction(subject: string, value: unknown): void {
  if (typeof value !== "function") {
    const type = value instanceof Promise ? "a promise" : typeof value;
    throw new TypeError(`${subject} needs a function to call, not ${type}`);
  }
}

export function convertKeysToSnakeCase(fields: object): Record<string, unknown> {
  return Object.fromEntries(
    Object.entries(fields).map(([name, value]) => [
      name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`),
      value,
    ]),
  );
}
