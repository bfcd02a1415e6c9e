// Makes an API key. The console's token cannot, or a stolen sign-in could be made to last. So the user either
// gives an admin's key for that one request, or runs the command that the form writes.

import { ApiError, call, list } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { capital } from "../core/format.js";
import { session } from "../core/session.js";
import { NAME_RULE } from "../ui/administration.js";
import { copyable } from "../ui/controls.js";
import { dialog, field, fieldRow } from "../ui/dialog.js";

const ROLES = ["read-only", "member", "admin"].map((role) => [role, capital(role)]);
const LIFETIMES = [
  ["1d", "In a day"],
  ["7d", "In 7 days"],
  ["30d", "In 30 days"],
  ["90d", "In 90 days"],
  ["365d", "In a year"],
  ["", "Never"],
];
const OPERATOR = [
  ["", "No"],
  ["yes", "Yes, of the server"],
];

export async function newKey(chosenOrganization) {
  const projects = (await list("projects", { organization: chosenOrganization })).data;
  // The server's spelling, not the address's, because it goes into a command.
  const [{ organization }] = projects;
  const command = h("div.snippet");
  const fields = h(
    "div.stack",
    { input: () => showCommand(Object.fromEntries(new FormData(fields.closest("form")))) },
    field("Name", "name", NAME_RULE),
    fieldRow(
      field("Project", "project", { options: projects.map(({ name }) => [name, name]), value: "default" }),
      field("Expires", "expires_in", { options: LIFETIMES, value: "90d" }),
    ),
    fieldRow(
      field("Role", "role", { options: ROLES, value: "member" }),
      session.identity.is_operator && field("Operator", "is_operator", { options: OPERATOR }),
    ),
  );
  const showCommand = (values) => fill(command, copyable(commandFor(organization, values)));
  showCommand({ project: "default", expires_in: "90d", role: "member" });

  const body = [
    fields,
    field("Your API key", "credential", {
      type: "password",
      required: true,
      placeholder: "spk_…",
      autocomplete: "one-time-code", // So that the browser does not offer to keep it.
      hint: [
        "A sign-in alone cannot make keys. An admin's key is sent with this one request, and not kept.",
        !isSecureContext && " Without https, both keys cross the network in clear.",
      ],
    }),
    h("div.field", {}, h("span", {}, "Or keep both keys out of the browser, and run this"), command),
  ];
  let made;
  const submit = async (values) => (made = await create(organization, values));
  if (await dialog({ title: `New key in ${organization}`, body, verb: "Create", submit })) showSecret(made);
}

function commandFor(
  organization,
  { name = "", project, role, expires_in: lifetime, is_operator: isOperator },
) {
  // No valid name needs quoting in a shell.
  const word = new RegExp(`^${NAME_RULE.pattern}$`).test(name) ? name : "NAME";
  const options = [`--org ${organization}`, `--project ${project}`, `--role ${role}`];
  return [
    "space admin keys create",
    word,
    ...options,
    lifetime && `--expires-in ${lifetime}`,
    isOperator && "--operator",
  ]
    .filter(Boolean)
    .join(" ");
}

async function create(organization, { credential, expires_in: lifetime, is_operator: isOperator, ...named }) {
  const aboutTheKey = (message) => new ApiError(message, 0, { field: "credential" });
  const key = credential.trim();
  if (!/^spk_[\da-f]{64}$/.test(key)) throw aboutTheKey("An API key is spk_ and 64 more characters.");
  const body = {
    ...named,
    organization,
    expires_in: lifetime || undefined,
    is_operator: Boolean(isOperator),
  };
  try {
    return await call("POST", "api-keys", { body, headers: { Authorization: `Bearer ${key}` } });
  } catch (error) {
    throw [401, 403].includes(error.status) ? aboutTheKey(error.message) : error;
  }
}

function showSecret({ name, key }) {
  const body = [
    h("p.muted", {}, "Copy it now. The server does not keep it, so it cannot be shown again."),
    h("div.snippet", {}, copyable(key)),
  ];
  dialog({ title: `The key ${name}`, body, dismissal: "Done" });
}
