/** A session's WebSocket. It reads only as fast as its user does, so a guest cannot fill this process's memory. */

import type { Socket } from "node:net";
import WebSocket from "ws";
import { errorFrom, ServiceUnavailable } from "../errors.js";
import type { Schemas } from "../schemas.js";
import { type Connector, reasonOf } from "./connector.js";

const MAX_MESSAGE_BYTES = 1 << 20;
const OPEN_TIMEOUT_MS = 60_000;

type Message = Uint8Array | Schemas["SocketFrame"];

export class SessionSocket {
  readonly #connection: Socket;
  readonly #socket: WebSocket;
  readonly #received: Message[] = [];
  #failure: ServiceUnavailable | undefined;
  #wake = () => {};

  static async open(connector: Connector, url: URL, token: string): Promise<SessionSocket> {
    const connection = await connector.connect(new URL(url.origin.replace(/^ws/, "http"))).catch((error) => {
      throw new ServiceUnavailable(`cannot reach Space at ${url.origin}: ${reasonOf(error)}`);
    });
    return new SessionSocket(connection, url, token);
  }

  private constructor(connection: Socket, url: URL, token: string) {
    this.#connection = connection;
    this.#socket = new WebSocket(url, {
      headers: { Authorization: `Bearer ${token}` },
      createConnection: () => connection,
      followRedirects: false,
      handshakeTimeout: OPEN_TIMEOUT_MS,
      maxPayload: MAX_MESSAGE_BYTES,
      perMessageDeflate: false,
    });
    this.#socket.on("message", (data: Buffer, isBinary) => {
      try {
        this.#received.push(isBinary ? data : JSON.parse(data.toString()));
      } catch {
        this.#fail("it sent text that is not JSON");
      }
      this.#socket.pause();
      this.#wake();
    });
    this.#socket.on("error", (error) => this.#fail(reasonOf(error)));
    this.#socket.on("close", () => this.#fail("the connection has ended"));
  }

  get isOpen(): boolean {
    return this.#socket.readyState === WebSocket.OPEN && !this.#received.length;
  }

  /** Returns once the system has taken the message. */
  send(message: Uint8Array | Schemas["ClientFrame"]): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#socket.send(ArrayBuffer.isView(message) ? message : JSON.stringify(message), (error) =>
        error ? reject(this.#fail(reasonOf(error))) : resolve(),
      );
    });
  }

  /** Returns the next message, and throws an `error` frame. */
  async receive(): Promise<Message> {
    for (;;) {
      const message = this.#received.shift();
      if (!this.#received.length) this.#socket.resume();
      if (message && !ArrayBuffer.isView(message) && message.type === "error") throw errorFrom(message);
      if (message) return message;
      if (this.#failure) throw this.#failure;
      await new Promise<void>((resolve) => {
        this.#wake = resolve;
      });
    }
  }

  async waitFor(type: Schemas["SocketFrame"]["type"]): Promise<void> {
    for (;;) {
      const frame = await this.receive();
      if (ArrayBuffer.isView(frame)) continue;
      if (frame.type === type) return;
      if (frame.type === "closed") throw new ServiceUnavailable(`the server closed the session: ${frame.reason}`);
    }
  }

  /** An idle socket does not keep the program from exiting. */
  setIdle(isIdle: boolean): void {
    if (isIdle) this.#connection.unref();
    else this.#connection.ref();
  }

  close(): void {
    this.#socket.terminate();
  }

  #fail(reason: string): ServiceUnavailable {
    this.#failure ??= new ServiceUnavailable(`the WebSocket to Space broke: ${reason}`);
    this.#wake();
    return this.#failure;
  }
}
