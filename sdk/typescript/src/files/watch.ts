/** Watches on files. */

import { errorFrom, ignoring, ServiceUnavailable } from "../errors.js";
import type { Schemas } from "../schemas.js";
import { Subscription } from "../subscription.js";
import { serverSentEvents } from "../transport/events.js";
import type { Http } from "../transport/http.js";
import { throughOutage } from "../waiting.js";

export interface FileEvent {
  /** `renamed` has the old name, and `created` then the new. After `missed`, look at the files anew. */
  kind: Schemas["FileEventFrame"]["kind"] | "missed";
  path: string;
}

export function watch(
  http: Http,
  sandboxId: string,
  request: Schemas["CreateWatch"],
  callersSignal: AbortSignal | undefined,
): Promise<Subscription<FileEvent>> {
  return Subscription.open(callersSignal, async (signal) => {
    const connect = async () => {
      const call = { path: { sandbox_id: sandboxId }, body: request, once: true, signal };
      const { attach } = await http.call("POST /v1/sandboxes/{sandbox_id}/file-watch-sessions", call);
      return (await http.events(attach as Schemas["Attach"], { signal })).body;
    };
    let body = await connect();

    return (async function* (): AsyncGenerator<FileEvent, void> {
      for (;;) {
        let failure: Schemas["ErrorFrame"] | undefined;
        try {
          for await (const { event } of serverSentEvents<Schemas["StreamFrame"]>(body)) {
            if (event.type === "file_event") yield { kind: event.kind, path: event.path };
            else if (event.type === "resync_required") yield { kind: "missed", path: request.path };
            else if (event.type === "error") failure = event;
            else if (event.type === "closed" && !failure) return;
          }
        } catch (error) {
          ignoring(ServiceUnavailable)(error);
        }
        if (failure) throw errorFrom(failure);
        body = await throughOutage(connect, signal);
        yield { kind: "missed", path: request.path };
      }
    })();
  });
}
