// A sandbox's network policy, and the gateway's decisions under it.

import { get, list, operate } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, when } from "../core/format.js";
import { can } from "../core/session.js";
import { card, cardHead, chips, facts, footnote } from "../ui/blocks.js";
import { badge, button, choice } from "../ui/controls.js";
import { confirm, dialog, field } from "../ui/dialog.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";
import { toast } from "../ui/toast.js";
import { hostOf, textOf } from "./destinations.js";

const MOST = 500;
const NO_NETWORK = {
  egress: { default_action: "deny", allow: [], deny: [], profiles: [] },
  network_credential_rules: [],
};

export function egressTab(box, signal) {
  const place = { page: 0 };
  let decision = null;

  const readPolicy = () =>
    get(`${box.path}/network-policy`).catch((error) =>
      error.status === 404 ? NO_NETWORK : Promise.reject(error),
    );

  async function changeAllowed(change) {
    const before = await readPolicy();
    const policy = { ...before, egress: { ...before.egress, allow: change(before.egress.allow) } };
    await operate("PATCH", box.path, { network_policy: { mode: "set", policy } });
    await view.refresh();
  }

  async function add(host) {
    await changeAllowed((allow) => [...allow.filter((entry) => textOf(entry) !== host), host]);
    toast(`Allowed ${host}`);
  }

  function allow(host) {
    const body = h(
      "p.muted",
      {},
      "The sandbox's code chose this name. Once it is allowed, that code can send it anything in the sandbox.",
    );
    return dialog({ title: `Allow ${host}?`, body, verb: "Allow", submit: () => add(host) });
  }

  function allowAny() {
    const body = field("Host", "host", {
      required: true,
      placeholder: "example.com",
      hint: "Or *.example.com, an address or a range; then :PORT, unless it is 80 or 443.",
    });
    return dialog({ title: "Allow a host", body, verb: "Allow", submit: ({ host }) => add(host.trim()) });
  }

  function policyCard({ egress, network_credential_rules: rules }) {
    const drop = (host) => () => changeAllowed((allow) => allow.filter((entry) => textOf(entry) !== host));
    const remover = (host) =>
      can("member") &&
      button(
        `Remove ${host}`,
        () =>
          confirm(`Remove ${host}?`, "Open connections that need this rule are cut.", "Remove", drop(host)),
        { icon: "close", look: "quiet square" },
      );
    const uses = rules.flatMap((rule) =>
      [...rule.credential_header_bindings, ...(rule.credential_query_bindings ?? [])].map(
        (each) => `${each.credential_reference_id} → ${rule.destination.exact_host}`,
      ),
    );
    return card(
      cardHead("Policy", can("member") && button("Allow a host", allowAny, { icon: "plus", look: "small" })),
      facts([
        [
          "By default",
          egress.default_action === "allow" ? "The public internet is allowed" : "Everything is denied",
        ],
        ["Allowed", chips(egress.allow.map(textOf), remover) || "No host is listed"],
        ["Denied", chips(egress.deny.map(textOf))],
        ["Profiles", chips(egress.profiles)],
        ["Secrets", chips(uses)],
      ]),
    );
  }

  function logCard({ data, hasMore }, policy) {
    const allowed = new Set(policy.egress.allow.map(textOf));
    function remedy(event) {
      const host = event.decision === "deny" && event.ground === "default" && hostOf(event);
      if (allowed.has(host)) return h("span.muted", {}, "Allowed since");
      return (
        host &&
        can("member") &&
        button("Allow this host", () => allow(host), { look: "small", key: event.id })
      );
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
    const columns = [
      ["Decision", (event) => badge(event.decision === "allow" ? "allowed" : "denied")],
      ["Destination", where, "grow lines"],
      ["Kind", (event) => [event.kind.toUpperCase(), event.count > 1 && ` ×${count(event.count)}`], "muted"],
      ["Time", (event) => when(event.at), "muted"],
      ["", remedy, "end"],
    ];
    function choose(value) {
      [decision, place.page] = [value, 0];
      return view.refresh();
    }
    return card(
      cardHead(
        "Log",
        choice(
          "Decision",
          [
            [null, "All"],
            ["deny", "Denied"],
            ["allow", "Allowed"],
          ],
          decision,
          choose,
        ),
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
        readPolicy(),
        list("egress-events", { sandbox_id: box.id, order: "newest", decision }, MOST),
        decision,
      ]),
    render: ([policy, log]) => [policyCard(policy), logCard(log, policy)],
  });
  return view;
}
