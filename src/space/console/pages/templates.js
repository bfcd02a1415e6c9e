// Templates, and their builds.

import { onParams, param } from "../core/address.js";
import { call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { MIB, bytes, duration, plural, tookMs, when } from "../core/format.js";
import { matcher } from "../core/search.js";
import { needs } from "../core/session.js";
import { isImage, newSandbox } from "../sandbox/create.js";
import { forEachRow } from "../ui/batch.js";
import { card, cardHead, chip, chips, footnote, pageHead } from "../ui/blocks.js";
import { badge, button, menu, search } from "../ui/controls.js";
import { confirm } from "../ui/dialog.js";
import { detailsButton, exactly } from "../ui/list.js";
import { live } from "../ui/live.js";
import { selectable } from "../ui/selection.js";
import { empty } from "../ui/states.js";
import { rowLink, table } from "../ui/table.js";
import { newBuild } from "./build-form.js";

const MOST_BUILDS = 200;
const MOST_TAGS = 3;
const KEPT = "Sandboxes and checkpoints keep what they use.";

const BUILD_COLUMNS = [
  ["Template", (build) => rowLink(`#/builds/${build.id}`, build.template), "clip"],
  ["State", (build) => badge(build.state)],
  [
    "Outcome",
    (build) =>
      h(
        "span",
        { title: build.error?.message },
        build.error?.message ?? h("code", {}, build.digest?.slice(0, 19)),
      ),
    "grow muted optional",
  ],
  ["Took", (build) => (build.completed_at ? duration(tookMs(build)) : "–"), "end optional"],
  ["Started", (build) => when(build.created_at), "muted end"],
];

const nameOf = ({ name }) => name;
const tagsOf = ({ variants }) => variants.flatMap((variant) => variant.tags);
// The server's own have no time of last use.
const isOwn = ({ variants }) => variants.some((variant) => variant.last_used_at);
const remove = ({ name }) => call("DELETE", `templates/${encodeURIComponent(name)}`);

const leastDisk = ({ variants: [latest] }) => (latest ? bytes(latest.size_mib * MIB) : "–");

function nameCell(template) {
  const { name, description } = template;
  const details = () => [
    ["Description", description],
    ["Tags", chips(tagsOf(template))],
    ["Least disk", leastDisk(template)],
    ["Updated", exactly(template.updated_at)],
  ];
  return [detailsButton(name, name, details), description && h("small", {}, description)];
}

function tagChips(template) {
  const all = tagsOf(template);
  if (!template.variants.length) return "Built at first use";
  return h(
    "div.chips",
    { title: all.join(", ") },
    all.slice(0, MOST_TAGS).map((tag) => chip(tag)),
    all.length > MOST_TAGS && `+${all.length - MOST_TAGS}`,
  );
}

function rowActions(template, refresh) {
  const { name, variants } = template;
  const [tag] = tagsOf(template).sort((a, b) => (b === "latest") - (a === "latest"));
  const items = [
    !isImage(name) &&
      (tag || !variants.length) && {
        label: "New sandbox",
        icon: "plus",
        off: needs("member"),
        run: () => newSandbox(tag && tag !== "latest" ? `${name}:${tag}` : name),
      },
    {
      label: "Delete",
      icon: "trash",
      isDanger: true,
      off: needs("member") ?? (!isOwn(template) && "It comes with the server."),
      run: () =>
        confirm(`Delete ${name}?`, `All its tags go. ${KEPT}`, "Delete", () =>
          remove(template).then(refresh),
        ),
    },
  ];
  return menu(`Actions for ${name}`, items.filter(Boolean));
}

function selectionActions(selected, refresh) {
  const rows = selected.filter(isOwn);
  const others = selected.filter((template) => !isOwn(template)).map(nameOf);
  const leftOut = others.length > 0 && ` Those that come with the server stay: ${others.join(", ")}.`;
  const run = () =>
    forEachRow({
      title: `Delete ${plural(rows.length, "template")}?`,
      consequence: [`All their tags go. ${KEPT}`, leftOut],
      verb: "Delete",
      done: `Deleted ${plural(rows.length, "template")}`,
      isDanger: true,
      rows,
      nameOf,
      run: remove,
    }).then(refresh);
  const off = needs("member") ?? (!rows.length && "These come with the server.");
  return [{ label: "Delete", icon: "trash", isDanger: true, off, run }];
}

export function templatesPage({ signal }) {
  const places = [{ page: 0 }, { page: 0 }];
  const selectableTable = selectable({
    nameOf,
    idOf: nameOf,
    actions: (rows) => selectionActions(rows, view.refresh),
  });
  const columns = [
    ["Name", nameCell, "grow lines"],
    ["Tags", tagChips, "muted optional"],
    ["Least disk", leastDisk, "muted end optional"],
    ["Updated", (template) => when(template.updated_at), "muted optional"],
    ["", (template) => rowActions(template, view.refresh), "end"],
  ];

  function render([allTemplates, allBuilds]) {
    const matches = matcher(param("q"));
    const references = (template) => tagsOf(template).map((tag) => `${template.name}:${tag}`);
    const templates = allTemplates.data.filter((each) =>
      matches([each.name, each.description, ...references(each)]),
    );
    const builds = allBuilds.data.filter((build) => matches([build.template, build.id, build.state]));
    // Also without rows, which empties the selection.
    const rows = selectableTable("Templates", columns, templates, places[0]);
    const noBuilds = allBuilds.data.length
      ? empty("search", "No build matches", "Try another search.")
      : empty(
          "layers",
          "No builds this week",
          "Build a template from a Dockerfile here, or with space template build.",
        );
    return [
      card(templates.length ? rows : empty("search", "No template matches", "Try another search.")),
      card(
        cardHead("Builds"),
        builds.length ? table("Builds", BUILD_COLUMNS, builds, places[1]) : noBuilds,
        allBuilds.hasMore && footnote(`Only the newest ${MOST_BUILDS} are shown and searched.`),
      ),
    ];
  }

  const load = () => Promise.all([list("templates"), list("template-builds", {}, MOST_BUILDS)]);
  const view = live({ signal, everyMs: 3000, load, render });
  onParams(signal, () => {
    for (const place of places) place.page = 0;
    view.redraw();
  });
  const build = button("New build", () => newBuild(), {
    icon: "plus",
    look: "primary",
    off: needs("member"),
    "aria-keyshortcuts": "n",
  });
  return h(
    "div.stack",
    {},
    pageHead("Templates", "What a new sandbox starts with.", build),
    h("div.toolbar", {}, search("Search templates and builds", signal)),
    view,
  );
}
