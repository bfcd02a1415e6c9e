// An organization's API keys.

import { hrefOf } from "../core/address.js";
import { call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, plural, when } from "../core/format.js";
import { can, needs, session } from "../core/session.js";
import { adminsOnly, chosenOrganization, organizationChooser, signOutWarning } from "../ui/administration.js";
import { forEachRow } from "../ui/batch.js";
import { chip, pageHead } from "../ui/blocks.js";
import { badge, button, copyable, menu } from "../ui/controls.js";
import { dialog } from "../ui/dialog.js";
import { detailsButton, exactly, filteredList } from "../ui/list.js";
import { selectable } from "../ui/selection.js";
import { empty } from "../ui/states.js";
import { toast } from "../ui/toast.js";
import { newKey } from "./new-key.js";

const CONSEQUENCE =
  "Its requests, streams, tokens and sign-ins end at once. Sandboxes and keys that it made remain.";

const hasExpired = ({ expires_at: end }) => end !== null && Date.parse(end) < Date.now();
const GROUPS = [
  ["", "All", () => true],
  ...["admin", "member", "read-only"].map((role) => [role, capital(role), (key) => key.role === role]),
  ["expired", "Expired", (key) => key.hasExpired],
];

const nameOf = ({ project, name }) => `${project}/${name}`;
const is = (key, organization, project, name) =>
  key.organization === organization && key.project === project && key.name === name;
const isOwn = (key) =>
  is(key, session.identity.organization, session.identity.project, session.identity.key_name);
const roleOf = (key) => `${capital(key.role)}${key.is_operator ? ", operator" : ""}`;
const revoke = ({ id }) => call("DELETE", `api-keys/${id}`);

function whyNotRevocable(key) {
  if (is(key, "default", "default", "local"))
    return "This is the installation's own key. To replace it, replace its file and restart the server.";
  return key.is_operator ? needs("operator") : undefined;
}

const factsOf = (key) => [
  ["Id", copyable(key.id)],
  ["Project", `${key.organization}/${key.project}`],
  ["Role", roleOf(key)],
  ["Created", exactly(key.created_at)],
  [key.hasExpired ? "Expired" : "Expires", exactly(key.expires_at) ?? "Never"],
];

export function keysPage({ signal }) {
  const head = (...actions) => pageHead("Keys", "The API keys of people and programs.", actions);
  if (!can("admin")) return adminsOnly(head());
  let all = [];

  async function load() {
    const { data, hasMore } = await list("api-keys", { organization: chosenOrganization() });
    all = data.reverse().map((key) => ({ ...key, hasExpired: hasExpired(key) }));
    return { data: all, hasMore };
  }

  function askToRevoke(key) {
    const isAnotherAdmin = (other) => other.id !== key.id && other.role === "admin" && !other.hasExpired;
    const isLastAdmin = key.role === "admin" && !key.hasExpired && !all.some(isAnotherAdmin);
    const body = [
      isOwn(key) && signOutWarning("You are signed in with this key."),
      isLastAdmin &&
        h(
          "p.notice",
          {},
          `It is the last admin's key of ${key.organization}. Only an operator can make another.`,
        ),
      h("p.muted", {}, CONSEQUENCE),
    ];
    async function submit() {
      await revoke(key);
      toast(`Revoked ${nameOf(key)}`);
    }
    const verb = isOwn(key) ? "Revoke and sign out" : "Revoke";
    return dialog({ title: `Revoke ${nameOf(key)}?`, body, verb, submit, isDanger: true }).then(view.refresh);
  }

  function actions(key) {
    // An operator's key also acts on other organizations, whose logs get those entries.
    const log = hrefOf("audit", { organization: key.is_operator ? "" : chosenOrganization(), key: key.id });
    const items = [
      { label: "Its audit log", icon: "list", run: () => (location.hash = log) },
      {
        label: "Revoke",
        icon: "trash",
        isDanger: true,
        off: whyNotRevocable(key),
        run: () => askToRevoke(key),
      },
    ];
    return menu(`Actions for ${nameOf(key)}`, items, { key: key.id });
  }

  function actionsForSeveral(selected) {
    // Once one's own key was revoked, the requests for the rest would be refused.
    const rows = selected.filter((key) => !isOwn(key));
    const revokeAll = () =>
      forEachRow({
        title: `Revoke ${plural(rows.length, "key")}?`,
        consequence: [
          "Their requests, streams, tokens and sign-ins end at once.",
          rows.length < selected.length &&
            h("b", {}, " This leaves out the key that you are signed in with."),
        ],
        verb: "Revoke",
        done: `Revoked ${plural(rows.length, "key")}`,
        rows,
        nameOf,
        run: revoke,
        isDanger: true,
      }).then(view.refresh);
    const run = selected.length === 1 ? () => askToRevoke(selected[0]) : revokeAll;
    const off = selected.every(whyNotRevocable) && whyNotRevocable(selected[0]);
    return [{ label: "Revoke", icon: "trash", isDanger: true, off, run }];
  }

  const columns = [
    [
      "Name",
      (key) => [
        h(
          "span",
          {},
          detailsButton(key.name, key.id, () => factsOf(key)),
          " ",
          isOwn(key) && chip("Yours"),
        ),
        h("small", {}, roleOf(key)),
      ],
      "grow lines",
    ],
    ["Project", (key) => key.project, "clip muted optional"],
    ["Created", (key) => when(key.created_at), "muted optional"],
    [
      "Expires",
      (key) => (key.hasExpired ? badge("expired", "warn") : key.expires_at ? when(key.expires_at) : "Never"),
      "muted",
    ],
    ["", actions, "end"],
  ];
  const table = selectable({ nameOf, actions: actionsForSeveral });
  const view = filteredList({
    signal,
    load,
    loadsBy: "organization",
    searchLabel: "Search by name, project or id",
    textsOf: (key) => [key.id, nameOf(key), roleOf(key)],
    groups: GROUPS,
    tools: organizationChooser(signal),
    draw: (rows, place) => table("Keys", columns, rows, place),
    none: () => empty("user", "No keys yet", "Make an admin's key first, who can then make the others."),
  });
  const create = button("New key", () => newKey(chosenOrganization()).then(view.refresh), {
    icon: "plus",
    look: "primary",
    "aria-keyshortcuts": "n",
  });
  return h("div.stack", {}, head(create), view);
}
