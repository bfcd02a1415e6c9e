// The form that makes a sandbox.

import { ApiError, call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { dialog, field, fieldRow, leadingOn, numbers } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";

/** One that was imported by its use is listed with the templates, but cannot be given as one. */
export const isImage = (name) => name.includes("/");

/** Pairs for a list to choose from. */
export async function templateOptions() {
  const names = (await list("templates")).data.flatMap(({ name, variants }) => {
    if (isImage(name)) return [];
    const tags = variants
      .flatMap((variant) => variant.tags)
      .map((tag) => (tag === "latest" ? name : `${name}:${tag}`));
    return variants.length ? tags.map((tag) => [tag, tag]) : [[name, `${name} (built at first use)`]];
  });
  return names.sort(([a], [b]) => (b === "base") - (a === "base"));
}

export const sizeFields = () =>
  fieldRow(
    field("vCPUs", "vcpu", { type: "number", min: 1, placeholder: "Template's" }),
    field("Memory (MiB)", "memory_mib", { type: "number", min: 128, placeholder: "Template's" }),
  );

const templateFields = async (template) => [
  field("Template", "template", { options: await templateOptions(), value: template }),
  sizeFields(),
];
const fromTemplate = (values) => ({
  template: values.template,
  resources: numbers(values, "vcpu", "memory_mib"),
});

export const newSandbox = async (template) =>
  form("New sandbox", await templateFields(template), fromTemplate);

export function newSandboxFrom(snapshotId, name) {
  const text =
    "It gets the snapshot's files, processes, size and variables, but not its sandbox's network policy.";
  return form(`New sandbox from ${name}`, h("p.muted", {}, text), () => ({ snapshot: snapshotId }));
}

export async function newSandboxWith(volume) {
  const options = [...(volume.writer_id ? [] : [["rw", "Read and write"]]), ["ro", "Read its last save"]];
  const mountFields = fieldRow(
    field("Mount at", "mount", { api: "volume_mounts", required: true, value: "/data" }),
    field("Access", "permissions", { options }),
  );
  return form(`New sandbox with ${volume.name}`, [mountFields, await templateFields()], (values) => ({
    ...fromTemplate(values),
    volume_mounts: [{ volume: volume.id, mount: values.mount.trim(), permissions: values.permissions }],
  }));
}

/** `sourceOf` turns the values of `sourceFields` into the request's fields that say what the sandbox starts from. */
function form(title, sourceFields, sourceOf) {
  const body = [
    field("Name", "name", { placeholder: "Optional" }),
    sourceFields,
    field("Allowed hosts", "allow", {
      placeholder: "example.com, *.example.org",
      hint: "With none, it has the template's network policy, or no network.",
    }),
    field("Suspend when idle for", "idle_timeout", {
      placeholder: "6h",
      hint: "Such as 90s, 15m or 2h. If you give one, using the sandbox wakes it.",
    }),
  ];
  function submit(values) {
    const allow = values.allow.split(/\s+|,(?![0-9]+(?:[\s,]|$))/).filter(Boolean);
    return create({
      ...sourceOf(values),
      name: values.name.trim() || undefined,
      idle_timeout: values.idle_timeout.trim() || undefined,
      network_policy: allow.length ? { egress: { allow } } : undefined,
    });
  }
  return dialog({ title, body, verb: "Create", submit });
}

/** And goes to its page. */
export async function create(body) {
  const goTo = leadingOn("The new sandbox is under Sandboxes.");
  const accepted = await call("POST", "sandboxes", { body });
  if (accepted.operation?.terminal_error) throw new ApiError(accepted.operation.terminal_error.message);
  const warning = accepted.operation?.result?.controller_response?.warning;
  if (warning) toast(`Warning: ${warning}`, true);
  if (accepted.build_id) toast("Its template is being built first. The log is under Templates.");
  goTo(`#/sandboxes/${accepted.sandbox_id}`);
}
