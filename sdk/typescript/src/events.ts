/** Lifecycle events, which resume after a broken connection without missing any. */

import { ServiceUnavailable } from "./errors.js";
import { type Abortable, filtersOf, type Metadata } from "./options.js";
import { type Decoded, decode, type Schemas } from "./schemas.js";
import { Subscription } from "./subscription.js";
import { SERVER_SENT_EVENTS, serverSentEvents } from "./transport/events.js";
import type { Reply } from "./transport/exchange.js";
import type { Http } from "./transport/http.js";
import { Outage } from "./waiting.js";

export type LifecycleEvent = Decoded<Schemas["LifecycleEvent"]>;

export interface EventOptions extends Abortable {
  /** The `sequence` of the last event that you have. By default, only new events come. */
  after?: number;
}

export function lifecycleEvents(
  http: Http,
  sandboxId: string | undefined,
  options: EventOptions & { metadata?: Metadata },
): Promise<Subscription<LifecycleEvent>> {
  return Subscription.open(options.signal, async (signal) => {
    let after = String(options.after ?? "now");
    const sending = { signal, headers: { Accept: SERVER_SENT_EVENTS } };
    const take = (reply: Reply) => {
      after = reply.headers.get("x-after") ?? after;
      return reply.body;
    };
    const connect = () =>
      sandboxId === undefined
        ? http.open(
            "GET /v1/lifecycle-events",
            { query: { after, metadata: filtersOf(options.metadata) }, ...sending },
            take,
          )
        : http.open(
            "GET /v1/sandboxes/{sandbox_id}/lifecycle-events",
            { path: { sandbox_id: sandboxId }, query: { after }, ...sending },
            take,
          );
    const first = await connect();

    return (async function* () {
      const outage = new Outage();
      for (let opened: typeof first | undefined = first; ; opened = undefined) {
        try {
          const body = opened ?? (await connect());
          outage.end();
          for await (const { event, id } of serverSentEvents<Schemas["LifecycleEvent"]>(body)) {
            after = id ?? after;
            yield decode(event);
          }
          throw new ServiceUnavailable("the server ended the stream");
        } catch (error) {
          await outage.endure(error, signal);
        }
      }
    })();
  });
}
