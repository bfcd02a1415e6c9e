// Previews and downloads.

import { fill, h } from "../../core/dom.js";
import { MIB, bytes, plural } from "../../core/format.js";
import { forEachRow } from "../../ui/batch.js";
import { dialog, field } from "../../ui/dialog.js";
import { toast } from "../../ui/toast.js";

const PREVIEW_BYTES = 256 * 1024;
// A download passes through the page's memory.
const MAX_DOWNLOAD_BYTES = 256 * MIB;
const ENCODINGS = [
  ["utf-8", "UTF-8"],
  ["windows-1252", "Western (Windows-1252, Latin-1)"],
  ["windows-1250", "Central European (Windows-1250)"],
  ["windows-1251", "Cyrillic (Windows-1251)"],
  ["gb18030", "Chinese, simplified (GB 18030)"],
  ["big5", "Chinese, traditional (Big5)"],
  ["shift_jis", "Japanese (Shift JIS)"],
  ["euc-kr", "Korean (EUC-KR)"],
  ["utf-16le", "UTF-16, little-endian"],
  ["utf-16be", "UTF-16, big-endian"],
];

export async function preview(files, entry) {
  const { content, size } = await files.readStart(entry.path, PREVIEW_BYTES);
  const [isCut, shown] = [size > content.size, h("div")];

  async function show(encoding) {
    const decoded = await decode(content, encoding);
    // The cut may have split a character.
    const text = (isCut ? decoded.replace(/\ufffd$/, "") : decoded).replace(/\r\n?/g, "\n");
    if (!text) fill(shown, h("p.muted", {}, "This file is empty."));
    else if (text.includes("\0")) fill(shown, h("p.muted", {}, "This is not text."));
    else fill(shown, h("pre.log", { tabindex: 0 }, text));
    return text;
  }

  const text = await show("utf-8");
  const isText = Boolean(text) && !text.includes("\0");
  const encoding = field("Encoding", "encoding", {
    options: ENCODINGS,
    hint: "It is not UTF-8 text. If you know its encoding, choose that.",
    change: (event) => show(event.target.value),
  });
  const body = [
    shown,
    size > 0 && h("small", {}, isText && isCut && `The first ${bytes(content.size)} of `, bytes(size)),
    /[\0\ufffd]/.test(text) && encoding,
  ];
  const submit = () => download(files, entry);
  return dialog({ title: entry.name, body, verb: "Download", dismissal: "Close", submit, isWide: isText });
}

/** Unlike TextDecoder, FileReader lets a byte order mark overrule the encoding. */
function decode(blob, encoding) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsText(blob, encoding);
  });
}

/** A directory comes as a tar. */
export async function download(files, { path, name, leads_to_directory: isDirectory }) {
  const read = isDirectory ? files.readArchive : files.readFile;
  // The browser shows nothing until the page has all of it.
  const notice = setTimeout(() => toast(`Downloading ${name}`), 1000);
  const content = await read(path, MAX_DOWNLOAD_BYTES).finally(() => clearTimeout(notice));
  const href = URL.createObjectURL(content);
  h("a", { href, download: isDirectory ? `${name}.tar` : name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function downloadAll(files, entries) {
  const what = plural(entries.length, "item");
  return forEachRow({
    title: `Download ${what}`,
    consequence: "Each is saved by itself, and a directory as a tar. The browser may ask to allow several.",
    verb: "Download",
    done: `Downloaded ${what}`,
    rows: entries,
    nameOf: (entry) => entry.name,
    run: (entry) => download(files, entry),
  });
}
