// An operator's list of organizations, with what each uses of its quotas.

import { hrefOf, onParams, param } from "../core/address.js";
import { call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { needs, session } from "../core/session.js";
import { QUOTAS, editQuotas, newOrganization } from "../operator/quotas.js";
import { operatorsOnly } from "../ui/administration.js";
import { card, footnote, pageHead } from "../ui/blocks.js";
import { badge, button, menu, search } from "../ui/controls.js";
import { confirm } from "../ui/dialog.js";
import { detailsButton } from "../ui/list.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";

const MOST = 200;

const isOver = ({ quotas, in_use: used }) => QUOTAS.some(({ key }) => used[key] > (quotas[key] ?? Infinity));

const quotaColumn = ({ key, label, format }) => [
  label,
  ({ quotas, in_use: used }) => [
    format(used[key]),
    quotas[key] !== null && h("span.muted", {}, ` of ${format(quotas[key])}`),
  ],
  "end optional",
];

const LIMITS = [
  ...QUOTAS.map(quotaColumn),
  ["Rate", ({ requests_per_second: rate }) => (rate ? `${count(rate)}/s` : "Default"), "muted end optional"],
];

function nameCell(organization) {
  const details = () => LIMITS.map(([title, cell]) => [title, cell(organization)]);
  return [
    detailsButton(organization.name, organization.name, details),
    isOver(organization) && h("span.aside", {}, badge("over quota", "warn")),
  ];
}

export function organizationsPage({ signal }) {
  const head = (action) =>
    pageHead("Organizations", "The tenants, and what each uses of its quotas.", action);
  if (needs("operator")) return operatorsOnly(head());
  const place = { page: 0 };

  function actions(organization) {
    const { name } = organization;
    const remove = () =>
      confirm(
        `Delete ${name}?`,
        [
          name === session.identity.organization &&
            h("b", {}, "You are signed in with one of its keys, and will be signed out. "),
          "Its keys, secrets and pools go with it, and its usage can no longer be read. It must hold no other data.",
        ],
        "Delete",
        () => call("DELETE", `organizations/${name}`).then(view.refresh),
      );
    const link = (label, icon, path) => ({
      label,
      icon,
      off: needs("admin"),
      run: () => (location.hash = hrefOf(path, { organization: name })),
    });
    const isKept = name === "default" && "The default organization cannot be deleted.";
    return menu(`Actions for ${name}`, [
      {
        label: "Edit quotas",
        icon: "pencil",
        run: () => editQuotas(organization).then(view.refresh),
        off: needs("admin"),
      },
      link("Its projects", "folder", "projects"),
      link("Its keys", "user", "keys"),
      link("Its audit log", "list", "audit"),
      { label: "Delete", icon: "trash", run: remove, off: needs("admin") ?? isKept, isDanger: true },
    ]);
  }

  const columns = [["Name", nameCell, "grow"], ...LIMITS, ["", actions, "end"]];
  const view = live({
    signal,
    everyMs: 10_000,
    load: () => list("organizations", { name_contains: param("q").trim(), include_usage: true }, MOST),
    render: ({ data, hasMore }) =>
      card(
        data.length
          ? table("Organizations", columns, data, place)
          : empty("search", "Nothing matches", "Try another search."),
        hasMore && footnote(`These are the oldest ${MOST}. Search to find the others.`),
      ),
  });
  onParams(signal, () => {
    place.page = 0;
    view.refresh();
  });
  const add = button("New organization", () => newOrganization().then(view.refresh), {
    icon: "plus",
    look: "primary",
    off: needs("admin"),
    "aria-keyshortcuts": "n",
  });
  return h("div.stack", {}, head(add), h("div.toolbar", {}, search("Search by name", signal)), view);
}
