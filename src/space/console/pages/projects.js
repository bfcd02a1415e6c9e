// An organization's projects.

import { hrefOf } from "../core/address.js";
import { call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { when } from "../core/format.js";
import { can, session } from "../core/session.js";
import {
  NAME_RULE,
  adminsOnly,
  chosenOrganization,
  organizationChooser,
  signOutWarning,
} from "../ui/administration.js";
import { chip, pageHead } from "../ui/blocks.js";
import { button, menu } from "../ui/controls.js";
import { dialog, field } from "../ui/dialog.js";
import { filteredList } from "../ui/list.js";
import { rowLink, table } from "../ui/table.js";
import { toast } from "../ui/toast.js";

const isOwn = ({ organization, name }) =>
  organization === session.identity.organization && name === session.identity.project;

function newProject(organization = session.identity.organization) {
  async function submit({ name }) {
    const made = await call("POST", "projects", { body: { name, organization } });
    toast(`Created ${made.name}`);
  }
  return dialog({
    title: `New project in ${organization}`,
    body: field("Name", "name", NAME_RULE),
    verb: "Create",
    submit,
  });
}

function askToRemove(project) {
  const { name, organization } = project;
  const body = [
    isOwn(project) && signOutWarning("You are signed in with one of its keys."),
    h(
      "p.muted",
      {},
      "Its keys are revoked and its secrets deleted, for good. It must have no sandboxes, volumes or checkpoints.",
    ),
  ];
  const submit = () => call("DELETE", `projects/${name}`, { query: { organization } });
  const verb = isOwn(project) ? "Delete and sign out" : "Delete";
  return dialog({ title: `Delete ${organization}/${name}?`, body, verb, submit, isDanger: true });
}

export function projectsPage({ signal }) {
  const head = (...actions) =>
    pageHead("Projects", "Each has its own keys, sandboxes, volumes, snapshots and secrets.", actions);
  if (!can("admin")) return adminsOnly(head());

  function actions(project) {
    const off = project.name === "default" && "The default project cannot be deleted.";
    const run = () => askToRemove(project).then(view.refresh);
    return menu(`Actions for ${project.name}`, [
      { label: "Delete", icon: "trash", isDanger: true, off, run },
    ]);
  }

  const keysOf = ({ name }) => hrefOf("keys", { organization: chosenOrganization(), project: name });
  const columns = [
    [
      "Name",
      (project) => [rowLink(keysOf(project), project.name), " ", isOwn(project) && chip("Yours")],
      "grow",
    ],
    ["Created", (project) => when(project.created_at), "muted"],
    ["", actions, "end"],
  ];
  const view = filteredList({
    signal,
    load: () => list("projects", { organization: chosenOrganization() }),
    loadsBy: "organization",
    searchLabel: "Search by name",
    textsOf: ({ name }) => [name],
    tools: organizationChooser(signal),
    draw: (rows, place) => table("Projects", columns, rows, place),
  });
  const create = button("New project", () => newProject(chosenOrganization()).then(view.refresh), {
    icon: "plus",
    look: "primary",
    "aria-keyshortcuts": "n",
  });
  return h("div.stack", {}, head(create), view);
}
