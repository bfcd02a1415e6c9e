// The hosts that run sandboxes.

import { call } from "../core/api.js";
import { h } from "../core/dom.js";
import { MIB, bytes, count, plural, when } from "../core/format.js";
import { needs } from "../core/session.js";
import { meter } from "../ui/blocks.js";
import { badge, menu } from "../ui/controls.js";
import { confirm } from "../ui/dialog.js";
import { detailsButton } from "../ui/list.js";

const SINGLE_HOST = "This server is a single host, not a cluster.";
const LAST_NODE = "No other node is ready, so no sandbox can start or wake until one is.";

function actions({ name, state, address, sandboxes, is_cordoned: isCordoned }, nodes, refresh) {
  const path = `nodes/${encodeURIComponent(name)}`;
  const post = (verb) => () => call("POST", `${path}:${verb}`).then(refresh);
  const isLast = !nodes.some((other) => other.name !== name && other.state === "ready");
  const cordon = isLast
    ? () => confirm(`Cordon ${name}?`, LAST_NODE, "Cordon", post("cordon"))
    : post("cordon");
  const suspends = `It takes no new sandboxes, and suspends the ${plural(sandboxes, "sandbox", "sandboxes")} that it runs.`;
  const drain = () =>
    confirm(`Drain ${name}?`, [suspends, isLast && ` ${LAST_NODE}`], "Drain", post("drain"));
  const remove = () =>
    confirm(
      `Remove ${name}?`,
      "Its certificates are revoked, and it needs a new invitation to join. Sandboxes whose disks are only there cannot start again.",
      "Remove",
      () => call("DELETE", path).then(refresh),
    );
  const off = needs("admin") ?? (!address && state !== "invited" && SINGLE_HOST);
  const items = [
    isCordoned
      ? { label: "Uncordon", icon: "play", run: post("uncordon"), off }
      : { label: "Cordon", icon: "pause", run: cordon, off },
    state === "lost" || state === "invited"
      ? { label: "Remove", icon: "trash", run: remove, off, isDanger: true }
      : { label: "Drain", icon: "moon", run: drain, off, isDanger: true },
  ];
  return menu(`Actions for ${name}`, items);
}

const memory = ({ used_mib: used, capacity_mib: most }) =>
  used === null
    ? "–"
    : h("span.gauge", {}, meter("Memory", used, most), `${bytes(used * MIB)} of ${bytes(most * MIB)}`);

const FIGURES = [
  ["Memory", memory, "optional"],
  ["Promised", (node) => bytes(node.committed_mib * MIB), "end optional"],
  ["Sandboxes", (node) => count(node.sandboxes), "end optional"],
  ["Runtimes", (node) => node.runtimes.join(", "), "muted optional"],
  ["Heard", (node) => when(node.heard_at), "muted optional"],
];

function nameCell(node) {
  const { name, problem, address } = node;
  const details = () => [
    ["Problem", problem],
    ["Address", address],
    ...FIGURES.map(([title, cell]) => [title, cell(node)]),
  ];
  return [
    h("span", {}, detailsButton(name, name, details)),
    (problem ?? address) && h("small", {}, problem ?? address),
  ];
}

export const nodeColumns = (nodes, refresh) => [
  ["Name", nameCell, "grow lines"],
  ["State", (node) => badge(node.state)],
  ...FIGURES,
  ["", (node) => actions(node, nodes, refresh), "end"],
];
