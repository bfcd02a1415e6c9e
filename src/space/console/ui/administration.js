// What the pages for admins and operators share.

import { onParams, param, setParams } from "../core/address.js";
import { list } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { needs, session } from "../core/session.js";
import { card } from "./blocks.js";
import { empty } from "./states.js";
import { attempt } from "./toast.js";

const MOST_ORGANIZATIONS = 1000;

export const NAME_RULE = {
  required: true,
  pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]*",
  maxlength: 63,
  autocapitalize: "off",
  hint: "Letters, digits, dots, dashes and underscores, beginning with a letter or digit.",
};

/** In place of a page. It asks the server nothing, since a forbidden request goes into the audit log. */
const onlyFor = (role) => (head) => h("div.stack", {}, head, card(empty("lock", `For ${role}s`, needs(role))));
export const adminsOnly = onlyFor("admin");
export const operatorsOnly = onlyFor("operator");

export const chosenOrganization = () => param("organization") || undefined;

/** For an operator, a list that sets the address's `organization`. It also clears the parameters in `resets`. */
export function organizationChooser(signal, { byDefault = session.identity.organization, resets } = {}) {
  if (!session.identity.is_operator) return null;
  const change = () => setParams({ ...resets, organization: select.value });
  const select = h("select", { "aria-label": "Organization", change });
  let names = [];

  function draw() {
    const chosen = param("organization") === byDefault ? "" : param("organization");
    const others = new Set([...names, chosen].filter((name) => name && name !== byDefault).sort());
    const option = (value) => h("option", { value }, value || byDefault);
    fill(select, ["", ...others].map(option)).value = chosen;
  }

  draw();
  onParams(signal, draw);
  attempt(async () => {
    names = (await list("organizations", {}, MOST_ORGANIZATIONS)).data.map(({ name }) => name);
    draw();
  });
  return select;
}

export const signOutWarning = (text) =>
  h(
    "p.notice",
    { role: "alert" },
    `${text} You will be signed out, and will need another key to sign in again.`,
  );
