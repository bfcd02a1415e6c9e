/** Events from the server, for as long as the caller wants them. */

import { onAbort } from "./waiting.js";

/** Iterate over it once. Leaving the loop closes it, as do `close` and `await using`. */
export class Subscription<T> implements AsyncIterable<T>, AsyncDisposable {
  readonly #events: AsyncIterable<T>;
  readonly #signal: AbortSignal | undefined;
  readonly #connection: AbortController;
  readonly #forget: () => void;

  /** @internal Returns once `connect` has, so that no later event is missed. */
  static async open<T>(
    signal: AbortSignal | undefined,
    connect: (signal: AbortSignal) => Promise<AsyncIterable<T>>,
  ): Promise<Subscription<T>> {
    const connection = new AbortController();
    const forget = onAbort(signal, () => connection.abort(signal?.reason));
    try {
      return new Subscription(await connect(connection.signal), signal, connection, forget);
    } catch (error) {
      forget();
      throw error;
    }
  }

  private constructor(
    events: AsyncIterable<T>,
    signal: AbortSignal | undefined,
    connection: AbortController,
    forget: () => void,
  ) {
    this.#events = events;
    this.#signal = signal;
    this.#connection = connection;
    this.#forget = forget;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<T, void> {
    try {
      for await (const event of this.#events) {
        this.#connection.signal.throwIfAborted();
        yield event;
      }
    } catch (error) {
      this.#signal?.throwIfAborted();
      if (!this.#connection.signal.aborted) throw error;
    } finally {
      this.close();
    }
  }

  /** Hangs up, and ends a loop that is waiting for an event. */
  close(): void {
    this.#forget();
    this.#connection.abort();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }
}
