// The overview: what the organization holds, what waits, how long creates take, and the latest operations.

import { hrefOf } from "../core/address.js";
import { get, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { duration, plural, tookMs } from "../core/format.js";
import { session } from "../core/session.js";
import { density } from "../operator/density.js";
import { queue } from "../operator/queue.js";
import { QUOTAS } from "../operator/quotas.js";
import { operationList } from "../sandbox/operations.js";
import { card, cardHead, meter, pageHead, tile } from "../ui/blocks.js";
import { chart } from "../ui/chart.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";

const MOST = 1000;
const PATHS = [
  ["pool", "Warm pool", "good"],
  ["restore", "Restore", "accent"],
  ["boot", "Boot", "warn"],
];

export function activityPage({ signal }) {
  const held = () => get("usage").then(({ in_use, quotas }) => ({ in_use, quotas }));
  const { organization, is_operator: isOperator } = session.identity;
  const quotas = isOperator && h("a", { href: hrefOf("organizations", { q: organization }) }, "Quotas");
  return h(
    "div.stack",
    {},
    pageHead("Activity", "What the organization holds, and how quickly its sandboxes start.", quotas),
    live({ signal, everyMs: 10_000, load: held, render: tiles }),
    isOperator && density(signal),
    queue(signal),
    live({
      signal,
      everyMs: 10_000,
      load: () => list("operations", { kind: "create_sandbox", include_helpers: false }, MOST),
      render: latency,
    }),
    operationList(null, signal, cardHead("Operations")),
  );
}

function tiles({ in_use: used, quotas }) {
  const one = ({ key, label, format }) =>
    quotas[key] == null
      ? tile(label, format(used[key]), "no quota")
      : tile(label, format(used[key]), `of ${format(quotas[key])}`, meter(label, used[key], quotas[key]));
  return h("div.tiles", {}, QUOTAS.map(one));
}

function latency({ data }) {
  const series = PATHS.map(([path, name, tone]) => {
    const own = data.filter((operation) => operation.result?.controller_response.start === path);
    return {
      name,
      tone,
      points: own.map((operation) => [Date.parse(operation.created_at), Math.max(tookMs(operation), 1)]),
    };
  }).filter(({ points }) => points.length);
  if (!series.length) {
    return card(
      cardHead("Create latency"),
      empty(
        "activity",
        "No creates this week",
        "Each create becomes a dot here, by how its sandbox was started.",
      ),
    );
  }
  const powers = series.flatMap(({ points }) => points.map(([, ms]) => Math.log10(ms)));
  const [low, high] = [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1];
  const ticks = Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  return card(
    cardHead(
      "Create latency",
      h("span.muted", {}, `The latest ${plural(powers.length, "create")}, on a logarithmic scale`),
    ),
    chart("Create latency over time", { series, ticks, format: duration, isDots: true }),
    h("ul.legend", {}, series.map(summary)),
  );
}

function summary({ name, tone, points }) {
  const sorted = points.map(([, ms]) => ms).sort((a, b) => a - b);
  const at = (share) => duration(sorted[Math.ceil(share * sorted.length) - 1]);
  return h(
    "li",
    { "data-tone": tone },
    h("b", {}, name),
    h("span.muted", {}, `median ${at(0.5)} · p95 ${at(0.95)} · ${plural(sorted.length, "create")}`),
  );
}
