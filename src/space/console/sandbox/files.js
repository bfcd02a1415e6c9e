// A sandbox's files. Listing them is no activity; reading or changing one is.

import { currentPath, hrefOf, onParams, param, setParams } from "../core/address.js";
import { fill, focusKey, h } from "../core/dom.js";
import { bytes, count, when } from "../core/format.js";
import { can } from "../core/session.js";
import { card } from "../ui/blocks.js";
import { button, menu, search } from "../ui/controls.js";
import { icon } from "../ui/icons.js";
import { selectable } from "../ui/selection.js";
import { empty, membersOnly } from "../ui/states.js";
import { rowLink } from "../ui/table.js";
import { toast } from "../ui/toast.js";
import { whileRunning } from "./asleep.js";
import { makeDirectory, moveAll, remove, removeAll, rename } from "./files/changes.js";
import { filesClient } from "./files/client.js";
import { parentOf, partsOf, pathOf } from "./files/paths.js";
import { download, downloadAll, preview } from "./files/reading.js";
import { uploadAll } from "./files/uploads.js";

const MAX_ENTRIES = 100000;

export function filesTab(box, signal) {
  if (!can("member")) return card(membersOnly("Reading files"));
  const [files, place, listing] = [filesClient(box), { page: 0 }, h("div")];
  const finder = search("Filter by name", signal);
  const changing = (change, ...what) => change(filesClient(box), ...what).finally(view.refresh);
  let shown;

  /** Where commands start, which only the paths in a listing tell. */
  async function startingDirectory() {
    const { entries } = await files.list(".", { limit: 1 }).catch(() => ({ entries: [] }));
    return entries.length ? parentOf(entries[0].path) : "/";
  }

  async function load() {
    const path = pathOf(partsOf(param("dir") || box.directory || (await startingDirectory())));
    box.directory = path;
    if (param("dir") !== path && !signal.aborted) setParams({ dir: path }, { replace: true });
    try {
      const entries = [];
      let cursor = null;
      do {
        if (entries.length >= MAX_ENTRIES)
          return { path, problem: `It has more than ${count(MAX_ENTRIES)} entries. Use space file ls.` };
        const page = await files.list(path, { cursor });
        entries.push(...page.entries);
        cursor = page.next_cursor;
      } while (cursor);
      return { path, entries: entries.sort((a, b) => b.leads_to_directory - a.leads_to_directory) };
    } catch (error) {
      if (!error.status || error.status >= 500) throw error;
      return { path, problem: error.message };
    }
  }

  const linkTo = (path) => hrefOf(currentPath(), { dir: path });

  function name(entry) {
    const link = entry.leads_to_directory
      ? rowLink(linkTo(entry.path), icon("folder"), entry.name)
      : button(entry.name, () => preview(files, entry), { icon: "file", look: "row-link", key: entry.path });
    return [link, entry.symlink_target && h("code.aside", {}, `→ ${entry.symlink_target}`)];
  }

  function actions(entry) {
    const saving = entry.leads_to_directory ? "Download as a tar" : "Download";
    return menu(`Actions for ${entry.name}`, [
      { label: saving, icon: "download", run: () => download(files, entry) },
      { label: "Rename", icon: "pencil", run: () => changing(rename, entry) },
      { label: "Move", icon: "folder", run: () => changing(moveAll, [entry]) },
      { label: "Delete", icon: "trash", isDanger: true, run: () => changing(remove, entry) },
    ]);
  }

  const columns = [
    ["Name", name, "grow"],
    ["Size", (entry) => (entry.file_type === "file" ? bytes(entry.size_bytes) : "–"), "muted end"],
    ["Mode", (entry) => h("code", {}, (entry.mode & 0o7777).toString(8).padStart(4, "0")), "muted optional"],
    ["Modified", (entry) => when(entry.modified_at), "muted optional"],
    ["", actions, "end"],
  ];
  const table = selectable({
    idOf: (entry) => entry.path,
    nameOf: (entry) => entry.name,
    actions: (entries) => [
      { label: "Download", icon: "download", run: () => downloadAll(files, entries) },
      { label: "Move", icon: "folder", run: () => changing(moveAll, entries) },
      { label: "Delete", icon: "trash", isDanger: true, run: () => changing(removeAll, entries) },
    ],
  });

  function entriesTable({ entries, problem }) {
    if (problem) return empty("warning", "This directory cannot be listed", problem);
    const wanted = param("q").trim().toLowerCase();
    const matching = entries.filter((entry) => entry.name.toLowerCase().includes(wanted));
    // Also when it is not shown, so that it drops the rows that have gone from its selection.
    const element = table("Files", columns, matching, place);
    if (matching.length) return element;
    return entries.length
      ? empty("search", "No name matches", "The filter looks only in this directory.")
      : empty("folder", "This directory is empty", "Upload a file, or make one in the terminal.");
  }

  function crumbs(path) {
    const parts = partsOf(path);
    function crumb(label, depth) {
      const isHere = depth === parts.length;
      const href = linkTo(pathOf(parts.slice(0, depth)));
      return h("a", { href, "data-key": `crumb ${depth}`, "aria-current": isHere ? "page" : null }, label);
    }
    return h(
      "nav.crumbs",
      { "aria-label": "Path" },
      crumb("/", 0),
      parts.map((part, index) => [index > 0 && "/", crumb(part, index + 1)]),
    );
  }

  const upload = (chosen) => chosen.length > 0 && changing(uploadAll, shown.path, chosen);

  function pick() {
    upload([...picker.files]);
    picker.value = ""; // Or choosing the same file again would be no change.
  }
  const picker = h("input", { type: "file", multiple: true, hidden: true, change: pick });

  function drop(event) {
    event.preventDefault();
    if ([...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory))
      toast("The console uploads only files. Use space cp for a directory.", true);
    else upload([...event.dataTransfer.files]);
  }

  function render(data) {
    const { path, problem } = data;
    // The link that led here is about to go, and the focus with it.
    if (shown && shown.path !== path && view.contains(document.activeElement))
      queueMicrotask(() => focusKey(view, `crumb ${partsOf(path).length}`));
    shown = data;
    const off = problem && "This directory cannot be listed.";
    const tool = (label, run, name) => button(label, run, { icon: name, look: "small", off });
    return h(
      "section.card.files",
      { dragover: (event) => event.preventDefault(), drop },
      h(
        "header.card-head",
        {},
        crumbs(path),
        h(
          "div.actions",
          {},
          finder,
          button("Refresh", view.refresh, { icon: "refresh", look: "small square" }),
          tool("New directory", () => changing(makeDirectory, path), "plus"),
          tool("Upload", () => picker.click(), "upload"),
          picker,
        ),
      ),
      fill(listing, entriesTable(data)),
    );
  }

  const view = whileRunning(box, "Its files can be read", { signal, load, render });
  onParams(signal, () => {
    place.page = 0;
    if (param("dir") !== box.directory) view.refresh();
    else if (shown) fill(listing, entriesTable(shown));
  });
  return view;
}
