// A sandbox's charts, and what it is made of.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { MIB, bytes, capital, duration, percent, when } from "../core/format.js";
import { card, cardHead, chips, facts } from "../ui/blocks.js";
import { chart } from "../ui/chart.js";
import { live } from "../ui/live.js";
import { whileRunning } from "./asleep.js";

export function overviewTab(box, signal) {
  const load = () => get(`${box.path}/stats`);
  return h(
    "div.stack",
    {},
    whileRunning(box, "CPU and memory are measured", { signal, everyMs: 2500, load, render: charts }),
    live({ signal, everyMs: 1000, load: () => box.sandbox, render: details }),
  );
}

function charts({ samples, vcpu, memory_bytes: memory, disk_bytes: disk }) {
  function panel(name, tone, most, format, valueOf, whole) {
    const points = samples.map((sample) => [Date.parse(sample.at), valueOf(sample)]);
    const now = h("span.muted", {}, h("b", {}, format(points.at(-1)[1])), ` of ${whole}`);
    return card(
      cardHead(name, now),
      chart(`${name} over time`, { series: [{ name, tone, points }], ticks: [0, most / 2, most], format }),
    );
  }
  return (
    samples.length > 0 &&
    h(
      "div.columns",
      {},
      panel("CPU", "accent", 1, percent, (sample) => sample.busy_vcpu / vcpu, `${vcpu} vCPU`),
      panel("Memory", "good", memory, bytes, (sample) => sample.used_memory_bytes, bytes(memory)),
      panel("Disk", "calm", disk, bytes, (sample) => sample.used_disk_bytes, bytes(disk)),
    )
  );
}

function details(sandbox) {
  const { effective_resources: size, pending_resources: next } = sandbox;
  const idle =
    sandbox.idle_timeout &&
    `${capital(sandbox.idle_action)} after ${duration(parseFloat(sandbox.idle_timeout) * 1000)}`;
  return card(
    cardHead("Details"),
    facts([
      ["Template", sandbox.template],
      [
        "Size",
        `${size.vcpu} vCPU · ${bytes(size.memory_mib * MIB)} memory · ${bytes(size.disk_mib * MIB)} disk`,
      ],
      ...(next ? [["At its next start", `${next.vcpu} vCPU · ${bytes(next.memory_mib * MIB)} memory`]] : []),
      ["Node", sandbox.node ?? "None"],
      ...(sandbox.helper_for ? [["Helper for", sandbox.helper_for]] : []),
      ["Created", when(sandbox.created_at)],
      ["When idle", idle ?? "It stays as it is"],
      ["Next expiry", sandbox.expires_at ? when(sandbox.expires_at) : "None"],
      ["Runtime", sandbox.runtime],
      ["Isolation", capital(sandbox.isolation_description)],
      [
        "Volumes",
        chips(sandbox.volume_mounts.map((each) => `${each.volume} at ${each.mount} (${each.permissions})`)),
      ],
      [
        "Host directories",
        chips(sandbox.host_mounts.map((each) => `${each.host_path} at ${each.mount} (${each.permissions})`)),
      ],
      ["Metadata", chips(Object.entries(sandbox.metadata).map((pair) => pair.join("=")))],
    ]),
  );
}
