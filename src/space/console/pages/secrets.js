// Secrets. Their values go in, and never come back.

import { onParams, param } from "../core/address.js";
import { list } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, count, shortId, when } from "../core/format.js";
import { matcher } from "../core/search.js";
import { needs } from "../core/session.js";
import { card, pageHead } from "../ui/blocks.js";
import { button, menu, search } from "../ui/controls.js";
import { live } from "../ui/live.js";
import { selectable } from "../ui/selection.js";
import { empty } from "../ui/states.js";
import { add, changeHosts, changeLimit, replaceValue, revoke, revokeAll } from "./secret-dialogs.js";

const whyLocked = ({ scope }) => needs(scope === "organization" ? "admin" : "member");

export function secretsPage({ signal }) {
  const place = { page: 0 };
  const changing = (change, ...what) => change(...what).finally(view.refresh);
  let all = [];

  function actions(secret) {
    const off = whyLocked(secret);
    const items = [
      { label: "Replace the value", icon: "refresh", off, run: () => changing(replaceValue, secret) },
      { label: "Change the limit", icon: "clock", off, run: () => changing(changeLimit, secret) },
      { label: "Change the hosts", icon: "globe", off: needs("admin"), run: () => changing(changeHosts, secret) },
      { label: "Revoke", icon: "trash", isDanger: true, off, run: () => changing(revoke, secret, all) },
    ];
    return menu(`Actions for ${secret.name}`, items, { key: secret.id });
  }

  function nameAndHosts({ name, hosts }) {
    const where = hosts.join(" ") || "No hosts yet";
    return [h("b", { title: name }, name), h("small", { title: where }, where)];
  }

  const columns = [
    ["Name and hosts", nameAndHosts, "grow lines"],
    [
      "Scope",
      ({ scope, sandbox_id: id }) => (id ? h("a", { href: `#/sandboxes/${id}` }, shortId(id)) : capital(scope)),
    ],
    [
      "Limit",
      ({ rate_limit_per_minute: limit }) => (limit ? `${count(limit)} a minute` : "No limit"),
      "muted optional",
    ],
    ["Changed", (secret) => when(secret.updated_at), "muted optional"],
    ["", actions, "end"],
  ];
  const table = selectable({
    nameOf: (secret) => secret.name,
    actions: (secrets) => [
      {
        label: "Revoke",
        icon: "trash",
        isDanger: true,
        off: secrets.map(whyLocked).find(Boolean),
        run: () => changing(revokeAll, secrets),
      },
    ],
  });

  function render({ data }) {
    all = data;
    const matches = matcher(param("q"));
    const matching = data.filter(({ name, scope, hosts }) => matches([name, scope, ...hosts]));
    const element = table("Secrets", columns, matching, place);
    if (matching.length) return card(element);
    const how =
      "Store an API token here, and name it in a sandbox's network policy. The sandbox can then use it without seeing it.";
    return card(
      data.length
        ? empty("search", "No secret matches", "Search by name, scope or host.")
        : empty("key", "No secrets yet", how),
    );
  }

  const view = live({ signal, everyMs: 5000, load: () => list("secrets"), render });
  onParams(signal, view.redraw);
  const create = button("New secret", () => changing(add), {
    icon: "plus",
    look: "primary",
    off: needs("member"),
    "aria-keyshortcuts": "n",
  });
  return h(
    "div.stack",
    {},
    pageHead("Secrets", "Credentials that the gateway adds to a sandbox's requests.", create),
    h("div.toolbar", {}, search("Search secrets", signal)),
    view,
  );
}
