/** The requests that one call of `Context.withTimeout` covers. */
export class TimeoutScope {
  readonly #parent: TimeoutScope | undefined;
  readonly #cancellers = new Set<(error: Error) => void>();
  #error: Error | undefined;

  constructor(parent: TimeoutScope | undefined) {
    this.#parent = parent;
  }

  /** Set once this scope or an enclosing one has expired. */
  get error(): Error | undefined {
    return this.#error ?? this.#parent?.error;
  }

  addCanceller(cancel: (error: Error) => void): void {
    this.#cancellers.add(cancel);
    this.#parent?.addCanceller(cancel);
  }

  removeCanceller(cancel: (error: Error) => void): void {
    this.#cancellers.delete(cancel);
    this.#parent?.removeCanceller(cancel);
  }

  expire(error: Error): void {
    this.#error = error;
    for (const cancel of this.#cancellers) cancel(error);
  }
}
