// What waits for room. An operator sees every organization's.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { MIB, bytes, capital, count, plural, shortId, when } from "../core/format.js";
import { session } from "../core/session.js";
import { card, cardHead } from "../ui/blocks.js";
import { live } from "../ui/live.js";
import { rowLink, table } from "../ui/table.js";

function what({ kind, count: waiting, organization, reason }) {
  const whose = session.identity.is_operator && h("span.muted", {}, ` of ${organization}`);
  const verb = kind.replace("_sandbox", "");
  return [
    h("span", {}, h("b", {}, plural(waiting, verb)), whose),
    h("small", { title: reason }, capital(reason)),
  ];
}

function oldest({ organization, sandbox_id: id }) {
  const name = h("code", { title: id }, shortId(id));
  return organization === session.identity.organization ? rowLink(`#/sandboxes/${id}`, name) : name;
}

const COLUMNS = [
  ["Waiting", what, "grow lines"],
  ["Memory asked for", (group) => bytes(group.memory_mib * MIB), "end optional"],
  ["Oldest", oldest, "optional"],
  ["Asked", (group) => when(group.since), "muted end"],
];

export function queue(signal) {
  const place = { page: 0 };
  function render({ data }) {
    const total = data.reduce((sum, group) => sum + group.count, 0);
    const summary = total ? `${count(total)} waiting for room` : "Nothing waits for room";
    return card(
      cardHead("Queue", h("span.muted", {}, summary)),
      total > 0 && table("Queue", COLUMNS, data, place),
    );
  }
  return live({ signal, everyMs: 3000, load: () => get("queue"), render });
}
