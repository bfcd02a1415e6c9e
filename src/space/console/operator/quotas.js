// An organization's limits, and the forms that set them. They are edited in the API's own units, so none is rounded.

import { Cancelled, call, get } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, mebibytes } from "../core/format.js";
import { NAME_RULE } from "../ui/administration.js";
import { ask, dialog, field, fieldRow } from "../ui/dialog.js";

export const QUOTAS = [
  { key: "sandboxes", label: "Sandboxes", format: count },
  { key: "vcpu", label: "vCPUs", format: count },
  { key: "memory_mib", label: "Memory", format: mebibytes, unit: " (MiB)" },
  { key: "storage_mib", label: "Storage", format: mebibytes, unit: " (MiB)" },
];

const numberOrNull = (text) => (text === "" ? null : Number(text));

function limitFields({ quotas = {}, in_use: used, requests_per_second: rate } = {}) {
  const fields = QUOTAS.map(({ key, label, unit = "" }) =>
    field(label + unit, key, {
      type: "number",
      min: 0,
      max: Number.MAX_SAFE_INTEGER,
      value: quotas[key],
      placeholder: "No limit",
      hint: used && `${count(used[key])} in use`,
    }),
  );
  return [
    fieldRow(fields.slice(0, 2)),
    fieldRow(fields.slice(2)),
    field("Requests a second", "requests_per_second", {
      type: "number",
      min: 1,
      value: rate,
      placeholder: "The server's setting",
    }),
  ];
}

/** Only what differs from `before`, so that a change which someone else has made meanwhile stays. */
function changesOf(values, before = {}) {
  const changed = (key, old) =>
    numberOrNull(values[key]) === (old ?? null) ? [] : [[key, numberOrNull(values[key])]];
  return {
    quotas: Object.fromEntries(QUOTAS.flatMap(({ key }) => changed(key, before.quotas?.[key]))),
    ...Object.fromEntries(changed("requests_per_second", before.requests_per_second)),
  };
}

async function confirmIfExceeded(name, quotas) {
  const { in_use: used } = await get("usage", { organization: name });
  const excesses = QUOTAS.filter(({ key }) => quotas[key] != null && quotas[key] < used[key]).map(
    ({ key, label, format }) =>
      `${label}: ${format(used[key])} in use, and the quota would be ${format(quotas[key])}. `,
  );
  const text = [excesses, `Nothing is removed, but ${name} can create no sandbox until it uses less.`];
  if (excesses.length && !(await ask("Set a quota below current use?", text, "Set anyway")))
    throw new Cancelled();
}

export function editQuotas(organization) {
  async function submit(values) {
    const body = changesOf(values, organization);
    if (!Object.keys(body.quotas).length && !("requests_per_second" in body)) return;
    await confirmIfExceeded(organization.name, body.quotas);
    await call("PATCH", `organizations/${organization.name}`, { body });
  }
  return dialog({
    title: `Quotas of ${organization.name}`,
    body: limitFields(organization),
    verb: "Save",
    submit,
  });
}

export function newOrganization() {
  const body = [
    field("Name", "name", NAME_RULE),
    limitFields(),
    h("small", {}, "Then give it a key, with ", h("code", {}, "space admin keys create"), "."),
  ];
  const submit = (values) =>
    call("POST", "organizations", { body: { name: values.name.trim(), ...changesOf(values) } });
  return dialog({ title: "New organization", body, verb: "Create", submit });
}
