// Changes to a sandbox's network policy, one rule at a time. The server says whether another rule would win.

import { Cancelled, get, operate } from "../core/api.js";
import { h } from "../core/dom.js";
import { needs } from "../core/session.js";
import { button } from "../ui/controls.js";
import { ask, confirm, dialog, field } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";
import { hostOf, textOf } from "./destinations.js";

const NO_NETWORK = {
  egress: { default_action: "deny", allow: [], deny: [], profiles: [] },
  network_credential_rules: [],
};
const HINTS = {
  allow: "Or *.example.com, an address or a range; then :PORT, unless it is 80 or 443.",
  deny: "Or *.example.com, an address or a range; then :PORT, to deny only that port.",
};
const LISTS = {
  allow: { verb: "Allow", done: "Allowed", other: "deny", outcome: "denied" },
  deny: { verb: "Deny", done: "Denied", other: "allow", outcome: "allowed" },
};

export const readPolicy = (box) =>
  get(`${box.path}/network-policy`).catch((error) =>
    error.details?.reason === "no_policy" ? NO_NETWORK : Promise.reject(error),
  );

const edit = (box, change) => operate("PATCH", `${box.path}/network-policy`, change);

/** Adds a rule to the list "allow" or "deny". `overruling` are rules that are already known to win over it. */
async function add(box, name, host, overruling = []) {
  const { other, outcome } = LISTS[name];
  for (const removed = []; ;) {
    if (overruling.length) {
      const rules = overruling.length > 1 ? "rules" : "rule";
      const text =
        `${host} stays ${outcome} under the ${other} ${rules} ${overruling.join(", ")}. ` +
        "A rule that you remove no longer applies to any other host either.";
      if (!(await ask(`Remove the ${other} ${rules}?`, text, `Remove and ${name}`))) throw new Cancelled();
      removed.push(...overruling);
    }
    try {
      return await edit(box, { [`add_${name}`]: [host], [`remove_${other}`]: removed });
    } catch (error) {
      if (error.details?.reason !== "overruled") throw error;
      overruling = error.details.rules.split(" ");
    }
  }
}

/** Only the gateway learns a name's address. So a rule for addresses is known to deny it only from the log. */
async function allow(box, host, loggedRule) {
  const { deny, allow_wins: allowWins } = (await readPolicy(box)).egress;
  const ranges = allowWins ? [] : deny.filter(({ ip, cidr }) => ip ?? cidr).map(textOf);
  const known = ranges.filter((rule) => rule === loggedRule);
  await add(box, "allow", host, known);
  const mayStayDenied = ranges.length > known.length && /[a-z]/i.test(host) && !host.includes("::");
  if (mayStayDenied) toast(`Allowed ${host}, unless its address is in the deny list.`, true);
  else toast(`Allowed ${host}`);
}

export function addRule(box, name, after) {
  const { verb, done } = LISTS[name];
  const body = field("Host", "host", {
    api: `add_${name}`,
    required: true,
    autocapitalize: "off",
    placeholder: "example.com",
    hint: HINTS[name],
  });
  async function submit(values) {
    const host = values.host.trim();
    if (name === "allow") await allow(box, host);
    else await add(box, name, host).then(() => toast(`${done} ${host}`));
    await after();
  }
  return dialog({ title: `${verb} a host`, body, verb, submit });
}

export function removeRule(box, name, rule, after) {
  const consequence =
    name === "allow"
      ? "Open connections that need this rule are cut."
      : "The sandbox can then reach these hosts, as far as the rest of its policy allows them.";
  const submit = () => edit(box, { [`remove_${name}`]: [rule] }).then(after);
  return confirm(`Remove the ${name} rule ${rule}?`, consequence, "Remove", submit);
}

/** The button for a denial in the log, if a change to the policy can lift it. */
export function remedy(box, event, after) {
  const host = event.decision === "deny" && ["default", "deny_rule"].includes(event.ground) && hostOf(event);
  const warning =
    "The sandbox's code chose this name. Once it is allowed, that code can send it anything in the sandbox.";
  const run = () =>
    dialog({
      title: `Allow ${host}?`,
      body: h("p.muted", {}, warning),
      verb: "Allow",
      submit: () => allow(box, host, event.rule).then(after),
    });
  return host && button("Allow this host", run, { look: "small", key: event.id, off: needs("member") });
}
