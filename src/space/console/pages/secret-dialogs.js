// The dialogs that store, change and revoke secrets. What a form shows is what it stores.

import { ApiError, Cancelled, call } from "../core/api.js";
import { plural } from "../core/format.js";
import { can } from "../core/session.js";
import { forEachRow } from "../ui/batch.js";
import { ask, confirm, dialog, field, fieldRow } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";

const SCOPES = ["sandbox", "project", "organization"];

const pathOf = (name) => `secrets/${encodeURIComponent(name)}`;
const scopeOf = ({ scope, sandbox_id }) => ({ scope, sandbox_id });

const valueField = () =>
  field("Value", "value", {
    type: "password",
    required: true,
    autocomplete: "one-time-code", // So that the browser does not offer to keep it.
    hint: "It is stored encrypted, and never shown again.",
  });

const limitField = (limit, hint) =>
  field("Uses a minute", "rate_limit_per_minute", {
    type: "number",
    min: 1,
    max: 10 ** 9,
    value: limit,
    placeholder: "No limit",
    hint,
  });

// To the API, 0 is no limit, and a missing field keeps the old one.
const limitOf = (values) => ({ rate_limit_per_minute: Number(values.rate_limit_per_minute) });

const bindingFields = ({ hosts = [], headers = [], query_parameters: parameters = [] } = {}) => [
  field("Hosts", "hosts", {
    required: true,
    value: hosts.join(" "),
    placeholder: "api.example.com",
    hint: "It is sent to no other. Separate them with spaces; each is HOST, HOST:PORT or *.DOMAIN.",
  }),
  fieldRow(
    field("Headers", "headers", {
      value: headers.join(" "),
      hint: "Besides Authorization, X-Api-Key and their like.",
    }),
    field("Query parameters", "query_parameters", {
      value: parameters.join(" "),
      hint: "For an API that takes its key in the URL.",
    }),
  ),
];

const namesOf = (text) => text.split(/[\s,]+/).filter(Boolean);
const bindingOf = (values) => ({
  hosts: values.hosts.split(/,?\s+|,(?!\d+\b(?![.-]))/).filter(Boolean),
  headers: namesOf(values.headers),
  query_parameters: namesOf(values.query_parameters),
});

/** By the reason of the server's refusal: the field that lifts it, and what to ask first. */
const CONSENTS = {
  exists: (name) => ({
    flag: "replace",
    question: [
      `Replace ${name}?`,
      "A secret of this name and scope exists. Its value, hosts and limit go for good, and running sandboxes use the new ones at once.",
      "Replace",
    ],
  }),
  revoked: (name, { revoked_at: at }) => ({
    flag: "reinstate",
    question: [
      `${name} has been revoked`,
      `That was on ${new Date(at).toLocaleString()}. If you store it, it is live again at once, for every sandbox whose policy names it.`,
      "Make it live again",
    ],
  }),
};

async function store(name, values, options) {
  const body = { value: values.value, ...bindingOf(values), ...limitOf(values), reinstate: false, ...options };
  try {
    await call("PUT", pathOf(name), { body });
    toast(`Stored ${name}`);
  } catch (error) {
    const consent = CONSENTS[error.details?.reason]?.(name, error.details);
    if (!consent) throw error;
    if (!(await ask(...consent.question))) throw new Cancelled();
    await store(name, values, { ...options, [consent.flag]: true });
  }
}

export function add() {
  const scopes = [["project", "This project"], ...(can("admin") ? [["organization", "The organization"]] : [])];
  const body = [
    field("Name", "name", {
      required: true,
      placeholder: "api-token",
      pattern: "\\s*\\w[\\w.\\-]*\\s*",
      autocapitalize: "off",
      hint: "Letters, digits, _, . and -. A project's secret hides the organization's of the same name.",
    }),
    valueField(),
    bindingFields(),
    fieldRow(field("Scope", "scope", { options: scopes }), limitField()),
  ];
  const submit = (values) => store(values.name.trim(), values, { scope: values.scope, replace: false });
  return dialog({ title: "New secret", body, verb: "Store", submit });
}

export function replaceValue(secret) {
  return dialog({
    title: `New value for ${secret.name}`,
    body: [
      valueField(),
      bindingFields(secret),
      limitField(secret.rate_limit_per_minute, "Leave it empty for no limit."),
    ],
    verb: "Store",
    submit: (values) => store(secret.name, values, scopeOf(secret)),
  });
}

async function change(secret, method, route, fields) {
  try {
    await call(method, pathOf(secret.name) + route, { body: { ...fields, ...scopeOf(secret) } });
    toast(`Changed ${secret.name}`);
  } catch (error) {
    throw error.status === 404 ? new ApiError("This secret has been revoked, so nothing was changed.") : error;
  }
}

export function changeLimit(secret) {
  const hint = "Over all sandboxes. Past it, requests get 429. Leave it empty for no limit.";
  return dialog({
    title: `Limit of ${secret.name}`,
    body: limitField(secret.rate_limit_per_minute, hint),
    verb: "Save",
    submit: (values) => change(secret, "PUT", "/rate-limit", limitOf(values)),
  });
}

export function changeHosts(secret) {
  return dialog({
    title: `Where ${secret.name} may go`,
    body: bindingFields(secret),
    verb: "Save",
    submit: (values) => change(secret, "PATCH", "", bindingOf(values)),
  });
}

const remove = (secret) => call("DELETE", pathOf(secret.name), { query: scopeOf(secret) });

/** The secret of a wider scope that sandboxes use once this one has gone. */
function successorOf(secret, remaining) {
  return SCOPES.slice(SCOPES.indexOf(secret.scope) + 1)
    .map((wider) => remaining.find(({ name, scope }) => name === secret.name && scope === wider))
    .find(Boolean);
}

export function revoke(secret, all) {
  const successor = successorOf(secret, all);
  const after = successor
    ? `sandboxes get the ${successor.scope}'s secret of this name instead`
    : "requests that need it are refused";
  const consequence = `Connections that have carried it are cut, and ${after}.`;
  return confirm(`Revoke ${secret.name}?`, consequence, "Revoke", () => remove(secret));
}

export function revokeAll(secrets) {
  const what = plural(secrets.length, "secret");
  return forEachRow({
    title: `Revoke ${what}?`,
    consequence:
      "Connections that have carried them are cut. Requests that need one are refused, unless a wider scope has its name.",
    verb: "Revoke",
    done: `Revoked ${what}`,
    rows: secrets,
    nameOf: ({ name, scope }) => `${name} (${scope})`,
    run: remove,
    isDanger: true,
  });
}
