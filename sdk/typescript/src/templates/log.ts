/** Follows a template's build to its end, across broken connections. */

import { ServiceUnavailable } from "../errors.js";
import type { Schemas } from "../schemas.js";
import { serverSentEvents } from "../transport/events.js";
import type { Http } from "../transport/http.js";
import { Outage } from "../waiting.js";

/** Gets each line, without its ending. */
export type OnLog = (line: string) => void;

type LogEvent = { type: "log"; text: string } | { type: "completed"; build: Schemas["Build"] };

export function toStderr(line: string): void {
  process.stderr.write(`${line}\n`);
}

export async function followBuild(
  http: Http,
  buildId: string,
  onLog: OnLog,
  signal?: AbortSignal,
): Promise<Schemas["Build"]> {
  const outage = new Outage();
  for (let after = "0"; ; ) {
    try {
      const call = { path: { build_id: buildId }, headers: { "Last-Event-ID": after }, signal };
      const body = await http.open("GET /v1/template-builds/{build_id}/logs", call, (reply) => reply.body);
      outage.end();
      for await (const { event, id } of serverSentEvents<LogEvent>(body)) {
        if (event.type === "completed") return event.build;
        after = id ?? after;
        if (event.type !== "log") continue;
        for (const line of event.text.replace(/(\r\n?|\n)$/, "").split(/\r\n?|\n/)) onLog(line);
      }
      throw new ServiceUnavailable("the server ended the log early");
    } catch (error) {
      await outage.endure(error, signal);
    }
  }
}
