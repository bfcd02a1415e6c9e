// A sandbox's files. Listing them is no activity; reading or changing one is.

import { call, reaching, request } from "../core/api.js";
import { h } from "../core/dom.js";
import { MIB, bytes, when } from "../core/format.js";
import { can } from "../core/session.js";
import { card } from "../ui/blocks.js";
import { button, menu } from "../ui/controls.js";
import { confirm, dialog } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { empty, membersOnly } from "../ui/states.js";
import { table } from "../ui/table.js";
import { attempt, toast } from "../ui/toast.js";
import { whileRunning } from "./asleep.js";

const PREVIEW_BYTES = 256 * 1024;
// A download passes through the page's memory.
const MAX_DOWNLOAD_BYTES = 256 * MIB;
const MAX_ENTRIES = 100000;

export function filesTab(box, signal) {
  if (!can("member")) return card(membersOnly("Reading files"));
  const [files, place] = [`${box.path}/files`, { page: 0 }];
  const ask = (verb, body) => call("POST", `${files}:${verb}`, { body });

  /** Where commands start, which only the paths in a listing tell. */
  async function startingDirectory() {
    const { entries } = await ask("list", { path: ".", passive: true, limit: 1 }).catch(() => ({
      entries: [],
    }));
    return (box.directory = entries.length ? parentOf(entries[0].path) : "/");
  }

  async function load() {
    const path = box.directory ?? (await startingDirectory());
    try {
      const entries = [];
      let cursor = null;
      do {
        if (entries.length >= MAX_ENTRIES)
          return { path, problem: `It has more than ${MAX_ENTRIES} entries. Use space file ls.` };
        const page = await ask("list", { path, passive: true, cursor });
        entries.push(...page.entries);
        cursor = page.next_cursor;
      } while (cursor);
      return { path, entries: entries.sort((a, b) => b.leads_to_directory - a.leads_to_directory) };
    } catch (error) {
      if (!error.status || error.status >= 500) throw error;
      return { path, problem: error.message };
    }
  }

  function go(path) {
    [box.directory, place.page] = [path, 0];
    return view.refresh();
  }

  async function upload(directory, entries, chosen) {
    async function send() {
      for (const file of chosen)
        await request("PUT", files, { query: pathQuery(join(directory, file.name)), body: file });
      toast(`Uploaded ${chosen.length === 1 ? chosen[0].name : `${chosen.length} files`}`);
    }
    const taken = chosen
      .map((file) => file.name)
      .filter((name) => entries.some((entry) => entry.name === name));
    await (taken.length
      ? confirm("Replace what is there?", `${directory} has ${taken.join(", ")} already.`, "Replace", send)
      : attempt(send));
    view.refresh();
  }

  function remove({ path, name, file_type: type }) {
    const consequence =
      type === "directory" ? "It goes for good, with all that it holds." : "It goes for good.";
    return confirm(`Delete ${name}?`, consequence, "Delete", () =>
      ask("remove", { path, recursive: true }).then(view.refresh),
    );
  }

  function name(entry) {
    const open = () => (entry.leads_to_directory ? go(entry.path) : preview(files, entry));
    const link = button(entry.name, open, {
      icon: entry.leads_to_directory ? "folder" : "file",
      look: "row-link",
      key: entry.path,
    });
    return [link, entry.symlink_target && h("code.aside", {}, `→ ${entry.symlink_target}`)];
  }

  function actions(entry) {
    const saving = entry.leads_to_directory
      ? []
      : [{ label: "Download", icon: "download", run: () => download(files, entry) }];
    return menu(`Actions for ${entry.name}`, [
      ...saving,
      { label: "Delete", icon: "trash", isDanger: true, run: () => remove(entry) },
    ]);
  }

  const columns = [
    ["Name", name, "grow"],
    ["Size", (entry) => (entry.file_type === "file" ? bytes(entry.size_bytes) : "–"), "muted end"],
    ["Mode", (entry) => h("code", {}, (entry.mode & 0o7777).toString(8).padStart(4, "0")), "muted"],
    ["Modified", (entry) => when(entry.modified_at), "muted"],
    ["", actions, "end"],
  ];

  function render({ path, entries, problem }) {
    const parts = path.split("/").filter(Boolean);
    const crumb = (label, depth) =>
      button(label, () => go(`/${parts.slice(0, depth).join("/")}`), {
        look: "quiet small",
        key: `crumb ${depth}`,
      });
    const picker = h("input", {
      type: "file",
      multiple: true,
      hidden: true,
      change: () => upload(path, entries, [...picker.files]),
    });
    return card(
      h(
        "header.card-head",
        {},
        h(
          "nav.crumbs",
          { "aria-label": "Path" },
          crumb("/", 0),
          parts.map((part, index) => [index > 0 && "/", crumb(part, index + 1)]),
        ),
        h(
          "div.actions",
          {},
          button("Refresh", view.refresh, { icon: "refresh", look: "small" }),
          entries && [button("Upload", () => picker.click(), { icon: "upload", look: "small" }), picker],
        ),
      ),
      problem && empty("warning", "This directory cannot be listed", problem),
      entries &&
        (entries.length
          ? table("Files", columns, entries, place)
          : empty("folder", "This directory is empty", "Upload a file, or make one in the terminal.")),
    );
  }

  const view = whileRunning(box, "Its files can be read", { signal, load, render });
  return view;
}

async function read(files, path, length) {
  const response = await request("GET", files, {
    query: pathQuery(path),
    headers: length && { Range: `bytes=0-${length - 1}` },
  });
  return reaching(response.blob());
}

async function preview(files, entry) {
  const head = entry.size_bytes ? await read(files, entry.path, PREVIEW_BYTES) : new Blob();
  const text = (await head.text()).replaceAll("\r\n", "\n");
  const isText = text && !text.includes("\0");
  const body = [
    isText
      ? h("pre.log", { tabindex: 0 }, text)
      : h("p.muted", {}, text ? "This is not text." : "This file is empty."),
    isText &&
      entry.size_bytes > PREVIEW_BYTES &&
      h("p.muted", {}, `The first ${bytes(PREVIEW_BYTES)} of ${bytes(entry.size_bytes)}.`),
  ];
  dialog({
    title: entry.name,
    body,
    verb: "Download",
    dismissal: "Close",
    submit: () => download(files, entry),
    isWide: isText,
  });
}

async function download(files, entry) {
  const tooLarge = () =>
    toast(`The console downloads up to ${bytes(MAX_DOWNLOAD_BYTES)}. Use space cp for this one.`, true);
  if (entry.size_bytes > MAX_DOWNLOAD_BYTES) return tooLarge();
  // By a range all the same, since it may have grown, or be a link.
  const content = entry.size_bytes ? await read(files, entry.path, MAX_DOWNLOAD_BYTES + 1) : new Blob();
  if (content.size > MAX_DOWNLOAD_BYTES) return tooLarge();
  // With no type that a browser would show.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: entry.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const parentOf = (path) => path.slice(0, path.lastIndexOf("/")) || "/";
const join = (directory, name) => `${directory.replace(/\/$/, "")}/${name}`;

/** A lone surrogate stands for a byte that is not UTF-8. */
function pathQuery(path) {
  const encode = (char) =>
    /^[\udc80-\udcff]$/u.test(char)
      ? `%${char.charCodeAt(0).toString(16).slice(2)}`
      : encodeURIComponent(char);
  return `path=${[...path].map(encode).join("")}`;
}
