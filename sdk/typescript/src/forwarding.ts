/** A local TCP port that leads to a sandbox's. Each connection is a WebSocket. */

import { once } from "node:events";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { HostError, SpaceError } from "./errors.js";
import { type Abortable, checkOptions } from "./options.js";
import type { Schemas } from "./schemas.js";
import { reasonOf } from "./transport/connector.js";
import type { Http } from "./transport/http.js";
import type { SessionSocket } from "./transport/socket.js";
import { onAbort } from "./waiting.js";

// A token opens connections for five minutes.
const RENEW_AFTER_MS = 200_000;

export interface ForwardOptions extends Abortable {
  /** By default a free one. */
  localPort?: number;
  /** By default `127.0.0.1`. Whoever can connect there reaches the sandbox. */
  host?: string;
  /** Gets the error of a connection that failed. By default it is a process warning. */
  onError?: (error: SpaceError) => void;
}

/** It lasts until `close`, the end of `await using`, or an abort of its `signal`. */
export interface Forward extends AsyncDisposable {
  readonly host: string;
  readonly port: number;
  readonly url: string;
  /** Stops listening, and cuts the connections. */
  close(): void;
}

export async function forward(http: Http, sandboxId: string, port: number, options: ForwardOptions): Promise<Forward> {
  checkOptions(options, "localPort", "host", "onError");
  const { localPort = 0, signal } = options;
  const host = options.host || "127.0.0.1"; // To Node.js, an empty one is every address.
  const { onError = (error) => process.emitWarning(`port ${port}: ${error.message}`, "SpaceWarning") } = options;
  const newSession = async () => {
    const call = { path: { sandbox_id: sandboxId }, body: { port }, once: true, signal };
    const { attach } = await http.call("POST /v1/sandboxes/{sandbox_id}/port-sessions", call);
    return { attach: attach as Schemas["Attach"], createdAt: Date.now() };
  };
  let session = await newSession();
  const connections = new Set<Socket>();

  const server = createServer({ allowHalfOpen: true }, async (local) => {
    connections.add(local);
    local.on("error", () => {}).on("close", () => connections.delete(local));
    try {
      if (Date.now() > session.createdAt + RENEW_AFTER_MS) session = await newSession();
      await carry(local, await http.socket(session.attach));
    } catch (error) {
      if (local.destroyed) return;
      local.resetAndDestroy(); // So that its peer cannot take this for the end of the data.
      onError(error instanceof SpaceError ? error : new SpaceError(reasonOf(error)));
    }
  });
  try {
    await once(server.listen(localPort, host), "listening");
  } catch (error) {
    throw new HostError(`cannot listen on ${host} port ${localPort}: ${reasonOf(error)}`);
  }
  server.on("error", (error) => onError(new HostError(`cannot accept a connection: ${error.message}`)));

  const bound = server.address() as AddressInfo;
  const stop = () => {
    server.close();
    for (const local of connections) local.destroy();
  };
  const forget = onAbort(signal, stop);
  const close = () => {
    forget();
    stop();
  };
  return {
    host: bound.address,
    port: bound.port,
    url: `http://${bound.family === "IPv6" ? `[${bound.address}]` : bound.address}:${bound.port}`,
    close,
    [Symbol.asyncDispose]: async () => close(),
  };
}

async function carry(local: Socket, remote: SessionSocket): Promise<void> {
  try {
    if (local.destroyed) return;
    local.on("close", () => remote.close());
    await remote.waitFor("attached");
    // If the guest has hung up, what it sent before that is still on its way.
    toGuest(local, remote).catch(() => local.resume());
    for (let message = await remote.receive(); ArrayBuffer.isView(message); message = await remote.receive()) {
      const data = message;
      await new Promise((resolve) => local.write(data, resolve));
    }
    local.end();
  } finally {
    remote.close();
  }
}

async function toGuest(local: Socket, remote: SessionSocket): Promise<void> {
  for await (const data of local.iterator({ destroyOnReturn: false })) await remote.send(data);
  await remote.send({ type: "close_stdin" });
}
