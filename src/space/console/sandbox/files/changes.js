// The dialogs that create, rename, move and delete.

import { ApiError, Cancelled } from "../../core/api.js";
import { plural } from "../../core/format.js";
import { forEachRow } from "../../ui/batch.js";
import { ask, confirm, dialog, field } from "../../ui/dialog.js";
import { isTaken } from "./client.js";
import { join, parentOf } from "./paths.js";
import { describe } from "./replacing.js";

const isDirectory = (entry) => entry?.file_type === "directory";
const nameOf = (entry) => entry.name;
const invalid = (why) => new ApiError(why, 0, { field: "text" });

/** A form with one field. `submit` gets its exact text, where FormData would lose a byte that is not UTF-8. */
function prompt({ title, label, verb, submit, ...options }) {
  const body = field(label, "text", { required: true, autocapitalize: "off", ...options });
  const input = body.querySelector("input");
  const before = input.value;
  const closed = dialog({ title, body, verb, submit: () => submit(input.value, input.value !== before) });
  input.select();
  return closed;
}

function pathIn(directory, name) {
  if (name.includes("/")) throw invalid("A name cannot contain /.");
  if (name === "." || name === "..") throw invalid("A name cannot be . or .. alone.");
  if (new Blob([name]).size > 255) throw invalid("A name can have at most 255 bytes.");
  return join(directory, name);
}

export function makeDirectory(files, directory) {
  async function submit(name) {
    try {
      await files.makeDirectory(pathIn(directory, name));
    } catch (error) {
      throw isTaken(error) ? invalid("This name is taken.") : error;
    }
  }
  return prompt({ title: "New directory", label: "Name", verb: "Create", submit });
}

export function rename(files, entry) {
  async function submit(name, isChanged) {
    if (!isChanged) return;
    const path = pathIn(parentOf(entry.path), name);
    try {
      return await files.move(entry.path, path, false);
    } catch (error) {
      if (!isTaken(error)) throw error;
    }
    const there = await files.stat(path);
    if (isDirectory(there) || (there && isDirectory(entry))) throw invalid("This name is taken.");
    if (there && !(await ask(`Replace ${name}?`, `${describe(there)} It goes for good.`, "Replace")))
      throw new Cancelled();
    await files.move(entry.path, path, Boolean(there));
  }
  return prompt({ title: `Rename ${entry.name}`, label: "Name", value: entry.name, verb: "Rename", submit });
}

export async function moveAll(files, entries) {
  const what = entries.length === 1 ? entries[0].name : plural(entries.length, "item");
  const from = parentOf(entries[0].path);
  let directory;

  async function submit(path, isChanged) {
    if (!isChanged) throw invalid("Give another directory.");
    const found = await files.stat(path.startsWith("/") || /^~(\/|$)/.test(path) ? path : join(from, path));
    if (!found?.leads_to_directory) throw invalid("There is no such directory.");
    directory = found.path;
    if (entries.length === 1) await run(entries[0]);
  }

  async function run({ path, name }) {
    try {
      await files.move(path, join(directory, name), false);
    } catch (error) {
      throw isTaken(error) ? new ApiError(`${join(directory, name)} exists, and was not replaced.`) : error;
    }
  }

  const form = { title: `Move ${what}`, label: "To the directory", value: from, submit };
  if (entries.length === 1) return prompt({ ...form, verb: "Move" });
  if (!(await prompt({ ...form, verb: "Next" }))) return false;
  return forEachRow({
    title: `Move ${what} to ${directory}?`,
    consequence: "Nothing there is replaced.",
    verb: "Move",
    done: `Moved ${what}`,
    rows: entries,
    nameOf,
    run,
  });
}

// What was listed as a file may be a full directory by now, and nobody has agreed to delete that.
const removeEntry = (files, entry) => files.remove(entry.path, isDirectory(entry));

export function remove(files, entry) {
  const consequence = isDirectory(entry) ? "It goes for good, with all that it holds." : "It goes for good.";
  return confirm(`Delete ${entry.name}?`, consequence, "Delete", () => removeEntry(files, entry));
}

export function removeAll(files, entries) {
  const what = plural(entries.length, "item");
  return forEachRow({
    title: `Delete ${what}?`,
    consequence: entries.some(isDirectory)
      ? "They go for good, and each directory with all that it holds."
      : "They go for good.",
    verb: "Delete",
    done: `Deleted ${what}`,
    rows: entries,
    nameOf: (entry) => (isDirectory(entry) ? `${entry.name}/` : entry.name),
    run: (entry) => removeEntry(files, entry),
    isDanger: true,
  });
}
