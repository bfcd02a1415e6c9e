// An operator's named allow lists, which any sandbox's network policy can name.

import { call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { needs } from "../core/session.js";
import { textOf } from "../sandbox/destinations.js";
import { NAME_RULE } from "../ui/administration.js";
import { chips, pageHead } from "../ui/blocks.js";
import { button, menu } from "../ui/controls.js";
import { askingToReplace, confirm, dialog, field } from "../ui/dialog.js";
import { detailsButton, filteredList } from "../ui/list.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";

const AT_ONCE = "It takes effect at once, in running sandboxes too.";

const pathOf = (name) => `egress-profiles/${encodeURIComponent(name)}`;
const hostsOf = ({ allow }) => allow.map(textOf);
// A comma between two ports belongs to its entry.
const entriesOf = (text) => text.split(/\s+|,(?!\d+(?:[\s,]|$))/).filter(Boolean);
const hostsField = (hosts = []) =>
  field("Allowed hosts", "allow", {
    rows: 8,
    value: hosts.join("\n"),
    placeholder: "example.com\n*.example.org",
    hint: `One on each line: a name, *.name, an address or a range, each with optional :PORTS. ${AT_ONCE}`,
  });

function newProfile() {
  const submit = ({ name, allow }) =>
    askingToReplace((replace) => call("PUT", pathOf(name), { body: { allow: entriesOf(allow), replace } }), {
      title: `Replace the profile ${name}?`,
      consequence: `There is one of that name, and its list would be lost. ${AT_ONCE}`,
      isTaken: ({ details }) => details.reason === "exists",
    });
  const body = [field("Name", "name", NAME_RULE), hostsField()];
  return dialog({ title: "New egress profile", body, verb: "Create", submit });
}

function edit(profile) {
  const put = (allow, expected) =>
    call("PUT", pathOf(profile.name), { body: { allow: entriesOf(allow), expected } });
  const submit = ({ allow }) =>
    askingToReplace((isSure) => put(allow, isSure ? undefined : profile.allow), {
      title: `Save over the change to ${profile.name}?`,
      consequence: "The profile has been changed or deleted since this form was opened. Saving undoes that.",
      verb: "Save mine",
      isTaken: ({ details }) => details.reason === "changed",
    });
  return dialog({ title: `Edit ${profile.name}`, body: hostsField(hostsOf(profile)), verb: "Save", submit });
}

function askToRemove({ name }) {
  const consequence = `The sandboxes that name it lose what it allowed. ${AT_ONCE}`;
  return confirm(`Delete ${name}?`, consequence, "Delete", () => call("DELETE", pathOf(name)));
}

export function egressProfilesPage({ signal }) {
  const off = needs("operator") ?? needs("admin");
  const refreshing = (action, about) => () => action(about).then(view.refresh);

  function actions(profile) {
    const why =
      off ?? (profile.source === "settings" && "It comes from the server's settings. Change it there.");
    return menu(`Actions for ${profile.name}`, [
      { label: "Edit", icon: "pencil", off: why, run: refreshing(edit, profile) },
      { label: "Delete", icon: "trash", isDanger: true, off: why, run: refreshing(askToRemove, profile) },
    ]);
  }

  const columns = [
    [
      "Name",
      (profile) => [
        detailsButton(profile.name, profile.name, () => [
          ["Allowed hosts", chips(hostsOf(profile)) || "None"],
        ]),
        h("small", {}, hostsOf(profile).join(" ")),
      ],
      "grow lines",
    ],
    ["Allows", ({ allow }) => plural(allow.length, "entry", "entries"), "muted end"],
    ["Set by", ({ source }) => (source === "api" ? "API" : "Settings"), "muted optional"],
    ["", actions, "end"],
  ];
  const view = filteredList({
    signal,
    load: () => list("egress-profiles"),
    searchLabel: "Search by name or host",
    textsOf: (profile) => [profile.name, ...hostsOf(profile)],
    draw: (rows, place) => table("Egress profiles", columns, rows, place),
    none: () =>
      empty("globe", "No profiles yet", "Give a list of hosts a name, and sandboxes can ask for it."),
  });
  const create = button("New profile", refreshing(newProfile), {
    icon: "plus",
    look: "primary",
    off,
    "aria-keyshortcuts": "n",
  });
  const text = "Named allow lists, which any sandbox's network policy can use.";
  return h("div.stack", {}, pageHead("Egress profiles", text, create), view);
}
