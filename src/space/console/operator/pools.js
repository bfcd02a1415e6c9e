// Every organization's warm pools.

import { ApiError, call, get } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { count, mebibytes, percent } from "../core/format.js";
import { needs, session } from "../core/session.js";
import { sizeFields, templateOptions } from "../sandbox/create.js";
import { meter } from "../ui/blocks.js";
import { menu } from "../ui/controls.js";
import { askingToReplace, confirm, dialog, field, numbers } from "../ui/dialog.js";
import { detailsButton } from "../ui/list.js";

const sizeField = (value) =>
  field("Sandboxes to keep ready", "size", {
    type: "number",
    min: 0,
    required: true,
    value,
    hint: "On each host; on Kubernetes, in all.",
  });

export async function newPool() {
  const own = session.identity.organization;
  const [options, { data: organizations }] = await Promise.all([templateOptions(), get("organizations")]);
  const listed = field("Template", "template", { options });
  // No key can list another organization's templates.
  const typed = field("Template", "template", { required: true, value: "base", hint: "By its name there." });
  const template = h("div", {}, listed);
  const named = (text) => text.trim().toLowerCase() || own;
  const input = ({ target }) => fill(template, named(target.value) === own ? listed : typed);
  const body = [
    field("Organization", "organization", { placeholder: own, list: "organizations", input }),
    h(
      "datalist",
      { id: "organizations" },
      organizations.map(({ name }) => h("option", { value: name })),
    ),
    template,
    sizeFields(),
    sizeField(2),
  ];

  async function submit(values) {
    const pool = {
      organization: named(values.organization),
      template: values.template.trim(),
      ...numbers(values, "vcpu", "memory_mib", "size"),
    };
    const put = (replace) =>
      call("PUT", "pools", { body: { ...pool, replace } }).catch((error) => {
        throw error.status === 404 ? new ApiError(error.message, 404, { field: "organization" }) : error;
      });
    await askingToReplace(put, {
      title: "Replace that pool?",
      consequence: (error) => `${error.message} Its size would become ${count(pool.size)}.`,
      isTaken: ({ status }) => status === 409,
    });
  }
  return dialog({ title: "New pool", body, verb: "Create", submit });
}

function actions({ organization, template, runtime, vcpu, memory_mib, disk_mib, size, source }, refresh) {
  const which = { organization, template, runtime, vcpu, memory_mib, disk_mib };
  const name = `the pool ${organization} / ${template}`;
  const resize = () =>
    dialog({
      title: `Resize ${name}`,
      body: sizeField(size),
      verb: "Resize",
      submit: (values) =>
        call("PATCH", "pools", { body: { ...which, size: Number(values.size) } }).then(refresh),
    });
  const remove = () =>
    confirm(
      `Delete ${name}?`,
      "If the settings or another organization have this pool too, it gets their size again.",
      "Delete",
      () => call("DELETE", "pools", { query: which }).then(refresh),
    );
  const isFixed = source === "settings" && "It comes from the settings. To empty it, resize it to 0.";
  const items = [
    { label: "Resize", icon: "layers", run: resize, off: needs("admin") },
    { label: "Delete", icon: "trash", run: remove, off: needs("admin") ?? isFixed, isDanger: true },
  ];
  return menu(`Actions for ${name}`, items, { key: JSON.stringify(which) });
}

const hitRate = ({ hit_rate: rate, hits, misses }) =>
  rate === null ? "–" : [percent(rate), h("span.aside", {}, `${count(hits)} of ${count(hits + misses)}`)];
const setBy = ({ source }) => (source === "api" ? "API" : "Settings");

function nameCell(pool) {
  const { organization, template, runtime, vcpu, memory_mib: memory, disk_mib: disk, problem } = pool;
  const shape = [runtime, vcpu && `${vcpu} vCPU`, memory && mebibytes(memory)].filter(Boolean).join(" · ");
  const details = () => [
    ["Problem", problem],
    ["Sandboxes", shape],
    ["Disk", disk && mebibytes(disk)],
    ["Hit rate, last hour", hitRate(pool)],
    ["Set by", setBy(pool)],
  ];
  const name = `${organization} / ${template}`;
  return [
    h("span", {}, detailsButton(name, `${name} ${shape} ${disk}`, details)),
    h("small", {}, problem ?? shape),
  ];
}

/** With several nodes, the size may be each one's, while the ready sandboxes are those of all. */
export function poolColumns(hasSeveralNodes, refresh) {
  const depth = ({ ready, size }) =>
    hasSeveralNodes
      ? [count(ready), h("span.aside", {}, `size ${count(size)}`)]
      : h("span.gauge", {}, h("span.optional", {}, meter("Ready", ready, size)), `${ready} of ${size}`);
  return [
    ["Pool", nameCell, "grow lines"],
    ["Ready", depth],
    ["Hit rate, last hour", hitRate, "optional"],
    ["Set by", setBy, "muted optional"],
    ["", (pool) => actions(pool, refresh), "end"],
  ];
}
