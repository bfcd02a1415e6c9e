// Secrets. Their values go in, and never come back.

import { call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, count, shortId, when } from "../core/format.js";
import { can } from "../core/session.js";
import { card, pageHead } from "../ui/blocks.js";
import { button, menu } from "../ui/controls.js";
import { confirm, dialog, field, fieldRow, numbers } from "../ui/dialog.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";
import { toast } from "../ui/toast.js";

const pathOf = (name) => `secrets/${encodeURIComponent(name)}`;
const valueField = () =>
  field("Value", "value", {
    type: "password",
    required: true,
    autocomplete: "off",
    hint: "It is stored encrypted, and never shown again.",
  });
const hostsField = (hosts = []) =>
  field("Hosts", "hosts", {
    required: true,
    value: hosts.join(" "),
    placeholder: "api.example.com",
    hint: "It is sent to no other. Separate them with spaces; each is HOST, HOST:PORT or *.DOMAIN.",
  });
const headersField = (headers = []) =>
  field("Headers", "headers", {
    value: headers.join(" "),
    hint: "Those that it may go in, besides Authorization, X-Api-Key and their like.",
  });
const queryField = (names = []) =>
  field("Query parameters", "query_parameters", {
    value: names.join(" "),
    hint: "Those that it may go in, for an API that takes its key in the URL.",
  });
const namesOf = (text = "") => text.split(/[\s,]+/).filter(Boolean);
const hostsOf = (text) => text.split(/,?\s+|,(?!\d+\b(?![.-]))/).filter(Boolean);
const boundTo = (values) => ({
  hosts: hostsOf(values.hosts),
  headers: namesOf(values.headers),
  query_parameters: namesOf(values.query_parameters),
});

export function secretsPage({ signal }) {
  const place = { page: 0 };

  async function put(name, body) {
    await call("PUT", pathOf(name), { body });
    toast(`Stored ${name}`);
    view.refresh();
  }

  function add() {
    const body = [
      field("Name", "name", {
        required: true,
        placeholder: "api-token",
        pattern: "\\w[\\w.\\-]*",
        hint: "Letters, digits, _, . and -. One of the same name and scope is replaced.",
      }),
      valueField(),
      hostsField(),
      headersField(),
      queryField(),
      fieldRow(
        field("Scope", "scope", {
          options: [
            ["project", "This project"],
            ...(can("admin") ? [["organization", "The organization"]] : []),
          ],
        }),
        field("Uses a minute", "rate_limit_per_minute", { type: "number", min: 1, placeholder: "No limit" }),
      ),
    ];
    const submit = (values) =>
      put(values.name, {
        value: values.value,
        ...boundTo(values),
        scope: values.scope,
        ...numbers(values, "rate_limit_per_minute"),
      });
    return dialog({ title: "New secret", body, verb: "Store", submit });
  }

  function actions({ id, name, scope, sandbox_id, hosts, headers, query_parameters }) {
    const replace = () =>
      dialog({
        title: `New value for ${name}`,
        body: [valueField(), hostsField(hosts), headersField(headers), queryField(query_parameters)],
        verb: "Store",
        submit: (values) => put(name, { value: values.value, ...boundTo(values), scope, sandbox_id }),
      });
    const bind = (values) =>
      call("PATCH", pathOf(name), { body: { ...boundTo(values), scope, sandbox_id } }).then(
        view.refresh,
      );
    const rebind = () =>
      dialog({
        title: `Where ${name} may go`,
        body: [hostsField(hosts), headersField(headers), queryField(query_parameters)],
        verb: "Save",
        submit: bind,
      });
    const remove = () => call("DELETE", pathOf(name), { query: { scope, sandbox_id } }).then(view.refresh);
    const revoke = () =>
      confirm(
        `Revoke ${name}?`,
        "Connections that have carried it are cut, and requests that need it are refused.",
        "Revoke",
        remove,
      );
    const items = [
      { label: "Replace the value", icon: "refresh", run: replace },
      ...(can("admin") ? [{ label: "Change the hosts", icon: "key", run: rebind }] : []),
      { label: "Revoke", icon: "trash", isDanger: true, run: revoke },
    ];
    const role = scope === "organization" ? "admin" : "member";
    return can(role) && menu(`Actions for ${name}`, items, { key: id });
  }

  const columns = [
    ["Name", (secret) => h("b", {}, secret.name), "grow"],
    [
      "Scope",
      ({ scope, sandbox_id: id }) =>
        id ? h("a", { href: `#/sandboxes/${id}` }, shortId(id)) : capital(scope),
    ],
    ["Hosts", ({ hosts }) => hosts.join(" ") || "None yet", "muted"],
    ["Limit", ({ rate_limit_per_minute: limit }) => (limit ? `${count(limit)} a minute` : "None"), "muted"],
    ["Changed", (secret) => when(secret.updated_at), "muted"],
    ["", actions, "end"],
  ];
  const none = () =>
    empty(
      "key",
      "No secrets yet",
      "Store an API token here, and name it in a sandbox's network policy. The sandbox can then use it without seeing it.",
    );
  const view = live({
    signal,
    everyMs: 5000,
    load: () => list("secrets"),
    render: ({ data }) => card(data.length ? table("Secrets", columns, data, place) : none()),
  });
  const create = button("New secret", add, { icon: "plus", look: "primary", "aria-keyshortcuts": "n" });
  return h(
    "div.stack",
    {},
    pageHead(
      "Secrets",
      "Credentials that the gateway adds to a sandbox's requests.",
      can("member") && create,
    ),
    view,
  );
}
