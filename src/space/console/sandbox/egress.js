// A sandbox's network policy, and the gateway's decisions under it.

import { onParams, param, setParams } from "../core/address.js";
import { list } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, when } from "../core/format.js";
import { needs } from "../core/session.js";
import { card, cardHead, chips, facts, footnote } from "../ui/blocks.js";
import { badge, button, choice } from "../ui/controls.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";
import { hostOf, textOf } from "./destinations.js";
import { addRule, readPolicy, remedy, removeRule } from "./rules.js";

const MOST = 500;
const DECISIONS = [
  [null, "All"],
  ["deny", "Denied"],
  ["allow", "Allowed"],
];

export function egressTab(box, signal) {
  const [place, off] = [{ page: 0 }, needs("member")];
  const chosen = () => DECISIONS.find(([value]) => value === param("decision"))?.[0] ?? null;

  function policyCard({ egress, network_credential_rules: rules }) {
    const adder = (name, label) =>
      button(label, () => addRule(box, name, view.refresh), { icon: "plus", look: "small", off });
    const remover = (name) => (rule) =>
      button(`Remove the ${name} rule ${rule}`, () => removeRule(box, name, rule, view.refresh), {
        icon: "close",
        look: "quiet square",
        off,
      });
    const uses = rules.flatMap((rule) =>
      [...rule.credential_header_bindings, ...(rule.credential_query_bindings ?? [])].map(
        (each) => `${each.credential_reference_id} → ${rule.destination.exact_host}`,
      ),
    );
    return card(
      cardHead("Policy", adder("allow", "Allow a host"), adder("deny", "Deny a host")),
      facts([
        [
          "By default",
          egress.default_action === "allow" ? "The public internet is allowed" : "Everything is denied",
        ],
        ["Allowed", chips(egress.allow.map(textOf), remover("allow")) || "No host is listed"],
        [
          egress.allow_wins ? "Denied, unless allowed" : "Denied, even if allowed",
          chips(egress.deny.map(textOf), remover("deny")),
        ],
        ["Profiles", chips(egress.profiles)],
        ["Secrets", chips(uses)],
      ]),
    );
  }

  function logCard({ data, hasMore }, { egress }, decision) {
    const [allowed, denied] = [egress.allow, egress.deny].map((rules) => new Set(rules.map(textOf)));
    function action(event) {
      const offered = remedy(box, event, view.refresh);
      const isListed = offered && allowed.has(hostOf(event)) && !denied.has(event.rule);
      return isListed ? h("span.muted", {}, "Now in the allow list") : offered;
    }
    const where = (event) => [
      h("code", {}, event.method && `${event.method} `, hostOf(event) ?? "–", event.path),
      h(
        "small",
        { title: event.reason },
        event.reason,
        event.secrets.length > 0 && `, with the secret ${event.secrets.join(", ")}`,
      ),
    ];
    const kind = (event) => [event.kind.toUpperCase(), event.count > 1 && ` ×${count(event.count)}`];
    const columns = [
      ["Decision", (event) => badge(event.decision === "allow" ? "allowed" : "denied")],
      ["Destination", where, "grow lines destination"],
      ["Kind", kind, "muted optional"],
      ["Time", (event) => when(event.at), "muted optional"],
      ["", action, "end remedy"],
    ];
    return card(
      cardHead(
        "Log",
        choice("Decision", DECISIONS, decision, (value) => setParams({ decision: value })),
      ),
      data.length
        ? table("Egress log", columns, data, place)
        : empty(
            "globe",
            "Nothing is logged",
            "Each lookup and connection that the sandbox tries appears here, with the reason for the decision.",
          ),
      hasMore && footnote(`These are the newest ${MOST}. space egress log has them all.`),
    );
  }

  const view = live({
    signal,
    everyMs: 2000,
    load: () =>
      Promise.all([
        readPolicy(box),
        list("egress-events", { sandbox_id: box.id, order: "newest", decision: chosen() }, MOST),
        chosen(),
      ]),
    render: ([policy, log, decision]) => [policyCard(policy), logCard(log, policy, decision)],
  });
  onParams(signal, () => {
    place.page = 0;
    view.refresh();
  });
  return view;
}
