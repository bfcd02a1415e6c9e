// The audit log. The server filters it, and the address holds the filters and the page.

import { hrefOf, onParams, param, setParams } from "../core/address.js";
import { get } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { capital } from "../core/format.js";
import { can } from "../core/session.js";
import { adminsOnly, chosenOrganization, organizationChooser } from "../ui/administration.js";
import { card, pageHead } from "../ui/blocks.js";
import { badge, button, choice, copyable, search } from "../ui/controls.js";
import { asRefusal, detailsButton, exactly, filterChip, refused } from "../ui/list.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";

const PAGE = 50;
// A filtered request looks through only a part of a long log.
const MOST_REQUESTS = 10;
const TYPING_MS = 250;
const OUTCOMES = [
  ["", "All"],
  ...["succeeded", "forbidden", "failed"].map((value) => [value, capital(value)]),
];
const SANDBOX_ID = /\bsbx_[\da-f-]{36}/;

const narrow = (changes, options) => setParams({ ...changes, cursor: "" }, options);
const actionOf = ({ action }) => capital(action.replaceAll("_", " ").replace(/\bapi\b/, "API"));

function actorOf({ actor, by_console: isConsole }) {
  const [organization, project, key] = actor.split("/");
  return [
    h("span", { title: key }, key, isConsole && h("span.aside", {}, "console")),
    h("small", { title: actor }, `${organization}/${project}`),
  ];
}

function result({ status }) {
  // The log has the request, and not how the operation that it began has ended.
  if (status === 202) return badge("accepted", "good");
  if (status < 400) return badge("succeeded");
  return status === 403 ? badge("forbidden", "bad") : badge("failed", "warn");
}

function factsOf(event) {
  const [sandboxId] = `${event.path} ${event.subject}`.match(SANDBOX_ID) ?? [];
  const ofKey = hrefOf("audit", { organization: chosenOrganization(), key: event.key_id });
  const closing = { click: ({ target }) => target.closest("dialog").close() };
  return [
    ["Time", exactly(event.at)],
    ["Request", h("code", {}, `${event.method} ${event.path}`)],
    ["Subject", event.subject],
    ["Sandbox", sandboxId && h("a", { href: `#/sandboxes/${sandboxId}` }, sandboxId)],
    ["Result", [result(event), ` HTTP ${event.status}`]],
    ["Key", [h("a", { href: ofKey, ...closing }, event.actor), event.by_console && ", in the console"]],
    ["Client's address", event.address],
    ["Request id", copyable(event.request_id)],
  ];
}

function time({ at }) {
  const moment = new Date(at);
  return [
    h("span", {}, moment.toLocaleTimeString(undefined, { hourCycle: "h23" })),
    h("small", {}, moment.toLocaleDateString(undefined, { dateStyle: "medium" })),
  ];
}

const COLUMNS = [
  ["Time", time, "lines"],
  [
    "Action",
    (event) => [
      detailsButton(actionOf(event), event.id, () => factsOf(event)),
      h("small", {}, event.subject ?? event.path),
    ],
    "grow lines",
  ],
  ["Key", actorOf, "clip lines optional"],
  ["Address", (event) => event.address ?? "–", "muted optional"],
  ["Result", result],
];

function wanted() {
  const same = ["organization", "outcome", "since", "until"].map((name) => [name, param(name)]);
  const pairs = [...same, ["search", param("q")], ["key_id", param("key")]];
  return Object.fromEntries(pairs.filter(([, value]) => value));
}

/** A time in the browser's zone, which the address holds in UTC. */
function timeFilter(label, name, signal) {
  const change = () => narrow({ [name]: box.value && new Date(box.value).toISOString() });
  const box = h("input", {
    type: "datetime-local",
    min: "1970-01-02T00:00",
    max: "9998-01-01T00:00",
    change,
  });
  function show() {
    const moment = new Date(param(name));
    const local = new Date(moment - moment.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 16) ?? "";
    // Setting it would wipe the parts that are typed so far.
    if (box.value !== local) box.value = local;
  }
  show();
  onParams(signal, show);
  return h("label.inline", {}, h("span", {}, label), box);
}

export function auditPage({ signal }) {
  const head = (...actions) =>
    pageHead("Audit log", "Requests that changed something or were forbidden, newest first.", actions);
  if (!can("admin")) return adminsOnly(head());
  const [outcomes, keyFilter, newerThan] = [h("div"), h("div.chips"), new Map()];
  let timer;

  async function load() {
    const [query, from, data] = [wanted(), param("cursor"), []];
    let [cursor, requests] = [from || undefined, 0];
    do {
      const page = await get("audit-events", { ...query, cursor, limit: PAGE - data.length });
      data.push(...page.data);
      cursor = page.next_cursor;
    } while (cursor && data.length < PAGE && ++requests < MOST_REQUESTS && !signal.aborted);
    return { data, from, next: cursor, query };
  }

  function pager({ data, from, next, query }) {
    const keyOf = (cursor) => JSON.stringify([query, cursor]);
    newerThan.set(keyOf(next), from);
    const newer = newerThan.get(keyOf(from));
    const turner = (text, cursor, off) => button(text, () => setParams({ cursor }), { look: "small", off });
    const isFirst = !from && "These are the newest entries.";
    return h(
      "div.pager",
      {},
      h("span", {}, next && data.length < PAGE && "Only a part of the log was searched. Older goes on."),
      turner("Newest", "", isFirst),
      newer && turner("Newer", newer),
      turner("Older", next, !next && "There are no older entries."),
    );
  }

  function render(page) {
    const { data, from, next, query, refusal } = page;
    if (refusal) return refused(refusal);
    const none = Object.keys(query).length
      ? empty("search", next ? "No match so far" : "Nothing matches", "Try another search or filter.")
      : empty("list", "No entries", "Each request that changes something is recorded here.");
    return card(data.length ? table("Audit log", COLUMNS, data) : none, (from || next) && pager(page));
  }

  function showFilters() {
    fill(
      outcomes,
      choice("Result", OUTCOMES, param("outcome"), (outcome) => narrow({ outcome })),
    );
    const clear = () => narrow({ key: "" });
    fill(keyFilter, param("key") && filterChip(`Key …${param("key").slice(-12)}`, "Show every key", clear));
  }

  const view = live({ signal, load: () => load().catch(asRefusal), render });
  showFilters();
  onParams(signal, () => {
    showFilters();
    clearTimeout(timer);
    timer = setTimeout(view.refresh, TYPING_MS);
  });
  const finder = search("Search by key, action, path or id", signal);
  finder.addEventListener("input", () => narrow({}, { replace: true }));
  const organizations = organizationChooser(signal, {
    byDefault: "All organizations",
    resets: { cursor: "" },
  });
  return h(
    "div.stack",
    {},
    head(button("Refresh", view.refresh, { icon: "refresh" })),
    h("div.toolbar", {}, h("div.filters", {}, finder, organizations), outcomes),
    h(
      "div.filters",
      {},
      timeFilter("From", "since", signal),
      timeFilter("Before", "until", signal),
      keyFilter,
    ),
    view,
  );
}
