// Ids that the client chooses, so that repeating a request after a lost response has no effect.

/** `crypto.randomUUID` is unavailable over plain HTTP. */
export function generateId() {
  return crypto
    .getRandomValues(new Uint8Array(12))
    .reduce((id, byte) => id + byte.toString(16).padStart(2, "0"), "");
}
