// Uploads. The sandbox renames a file into place once all of it has arrived, so one that is cut changes nothing.

import { ApiError, Cancelled, UNREACHABLE } from "../../core/api.js";
import { fill, h } from "../../core/dom.js";
import { bytes, count, plural } from "../../core/format.js";
import { progress } from "../../ui/blocks.js";
import { badge } from "../../ui/controls.js";
import { dialog } from "../../ui/dialog.js";
import { toast } from "../../ui/toast.js";
import { isTaken } from "./client.js";
import { join } from "./paths.js";
import { describe } from "./replacing.js";

const TONES = { uploaded: "good", failed: "bad", skipped: "plain", waiting: "plain" };
const totalOf = (items) => items.reduce((sum, { file }) => sum + file.size, 0);

/** Starts at once, in a dialog that stays if any file fails. */
export function uploadAll(files, directory, chosen) {
  const items = chosen.map((file) => ({ file, path: join(directory, file.name), line: h("li") }));
  const having = (...states) => items.filter(({ state }) => states.includes(state));
  const bar = progress("Upload");

  function mark(item, state, why) {
    item.state = state;
    fill(item.line, h("b", {}, item.file.name), badge(state, TONES[state]), why && h("small", {}, why));
  }

  async function forEachWaiting(step) {
    for (const item of having("waiting")) {
      try {
        await step(item);
      } catch (error) {
        if (!(error instanceof ApiError) || error instanceof Cancelled) throw error;
        mark(item, "failed", error.message);
      }
    }
  }

  /** A browser sends a whole file before it reads a refusal, so this looks first. */
  async function look(item, signal) {
    item.there = await files.stat(item.path, signal);
    if (item.there?.leads_to_directory) throw new ApiError("A directory has this name.");
  }

  async function settle(taken) {
    if (taken.length && !(await agreesToReplace(taken))) for (const item of taken) mark(item, "skipped");
  }

  async function send(item, signal) {
    const [before, total] = [totalOf(having("uploaded")), totalOf(having("uploaded", "waiting", "uploading"))];
    function onProgress(sent) {
      item.sent = sent;
      bar.set(before + sent, total || 1, `${bytes(before + sent)} of ${bytes(total)}`);
    }
    mark(item, "uploading");
    item.line.scrollIntoView({ block: "nearest" });
    onProgress(0);
    try {
      await files.write(item.path, item.file, { replace: Boolean(item.there), signal, onProgress });
      mark(item, "uploaded");
    } catch (error) {
      if (error.message === UNREACHABLE) await requireReadable(item.file);
      if (!isTaken(error)) throw error;
      await look(item, signal);
      if (!item.there) throw error;
      await settle([item]);
      if (item.state !== "skipped") await send(item, signal);
    }
  }

  function summary() {
    const states = ["uploaded", "skipped", "failed"].filter((state) => having(state).length);
    return states.map((state) => `${plural(having(state).length, "file")} ${state}`).join(", ");
  }

  async function submit(_, signal) {
    for (const item of having(undefined, "failed")) mark(item, "waiting");
    const holdPage = (event) => event.preventDefault();
    addEventListener("beforeunload", holdPage);
    try {
      await forEachWaiting((item) => look(item, signal));
      await settle(having("waiting").filter(({ there }) => there));
      await forEachWaiting((item) => send(item, signal));
    } catch (error) {
      if (error instanceof Cancelled) {
        const [late] = having("uploading").filter(({ file, sent }) => sent >= file.size);
        const doubt = late && `All of ${late.file.name} had been sent, so it may have been stored`;
        toast(`Cancelled. ${[summary(), doubt].filter(Boolean).join(". ") || "Nothing was uploaded"}.`);
      }
      throw error;
    } finally {
      removeEventListener("beforeunload", holdPage);
      bar.hidden = true;
    }
    if (having("failed").length) throw new ApiError(`${summary()}. Upload tries what failed again.`);
    toast(summary());
  }

  const lines = items.map(({ line }) => line);
  const body = [h("ul.results", { tabindex: 0, "aria-label": "Files" }, lines), bar];
  const closed = dialog({ title: `Upload to ${directory}`, body, verb: "Upload", submit, canCancel: true });
  bar.closest("form").requestSubmit();
  return closed;
}

function agreesToReplace(taken) {
  const line = ({ file, there }) =>
    h(
      "li",
      {},
      h("b", {}, file.name),
      h("small", {}, describe(there), there.symlink_target && " The upload replaces what that leads to."),
    );
  return dialog({
    title: `Replace ${taken.length === 1 ? taken[0].file.name : `${count(taken.length)} files`}?`,
    body: h("ul.results", { tabindex: 0, "aria-label": "Files that exist" }, taken.map(line)),
    verb: "Replace",
    dismissal: "Skip",
    submit() {},
    isDanger: true,
  });
}

/** A browser reports a file that it cannot read as a failure of the network. */
async function requireReadable(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new ApiError("The browser cannot read it. If it has changed since you chose it, choose it again.");
  }
}
