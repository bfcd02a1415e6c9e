// Secrets. Their values go in, and never come back.

import { list } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, count, shortId, when } from "../core/format.js";
import { needs } from "../core/session.js";
import { chips, pageHead } from "../ui/blocks.js";
import { button, menu } from "../ui/controls.js";
import { detailsButton, exactly, filteredList } from "../ui/list.js";
import { selectable } from "../ui/selection.js";
import { empty } from "../ui/states.js";
import { add, changeHosts, changeLimit, replaceValue, revoke, revokeAll } from "./secret-dialogs.js";

const whyLocked = ({ scope }) => needs(scope === "organization" ? "admin" : "member");
const scopeOf = ({ scope, sandbox_id: id }) =>
  id ? h("a", { href: `#/sandboxes/${id}` }, shortId(id)) : capital(scope);
const limitOf = ({ rate_limit_per_minute: limit }) => (limit ? `${count(limit)} a minute` : "No limit");

const factsOf = (secret) => [
  ["Hosts", chips(secret.hosts) || "None yet"],
  ["Other headers", chips(secret.headers)],
  ["Query parameters", chips(secret.query_parameters)],
  ["Scope", scopeOf(secret)],
  ["Limit", limitOf(secret)],
  ["Changed", exactly(secret.updated_at)],
];

function nameAndHosts(secret) {
  const where = secret.hosts.join(" ") || "No hosts yet";
  return [detailsButton(secret.name, secret.id, () => factsOf(secret)), h("small", { title: where }, where)];
}

export function secretsPage({ signal }) {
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

  const columns = [
    ["Name and hosts", nameAndHosts, "grow lines"],
    ["Scope", scopeOf],
    ["Limit", limitOf, "muted optional"],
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

  async function load() {
    const found = await list("secrets");
    all = found.data;
    return found;
  }

  const view = filteredList({
    signal,
    load,
    searchLabel: "Search secrets",
    textsOf: ({ name, scope, hosts }) => [name, scope, ...hosts],
    draw: (rows, place) => table("Secrets", columns, rows, place),
    none: () =>
      empty(
        "key",
        "No secrets yet",
        "Store an API token here, and name it in a sandbox's network policy. The sandbox can then use it without seeing it.",
      ),
  });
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
    view,
  );
}
