// The API's calls for one sandbox's files. None relies on a listing, which is out of date as soon as it is shown.

import { ApiError, call, request } from "../../core/api.js";
import { bytes } from "../../core/format.js";
import { upload } from "../../core/upload.js";
import { ask } from "../../ui/dialog.js";
import { pathQuery } from "./paths.js";

export const isTaken = (error) => error.details?.reason === "EEXIST";

const agreesToWeakerCheck = () =>
  ask(
    "Go on with an older sandbox?",
    "This sandbox runs an earlier release's agent. The console checks first that a name is free, " +
      "but a file that takes it while the upload or the move is under way is replaced.",
    "Go on",
  );

/** Make one for each action that changes files, since it asks its question only once. */
export function filesClient(box) {
  let agreement;
  const route = `${box.path}/files`;
  const post = (verb, body, signal) => call("POST", `${route}:${verb}`, { body, signal });

  /** Null if nothing is there. */
  async function stat(path, signal) {
    try {
      return (await post("stat", { path }, signal)).entry;
    } catch (error) {
      if (error.details?.reason === "ENOENT") return null;
      throw error;
    }
  }

  /** Up to `most` of a file's first bytes, and its `size` now. */
  async function readStart(path, most) {
    try {
      const headers = { Range: `bytes=0-${most - 1}` };
      const response = await request("GET", route, { query: pathQuery(path), headers });
      const size = Number(response.headers.get("Content-Range").split("/")[1]);
      return { content: await bodyOf(response, most), size };
    } catch (error) {
      // An empty file has no range.
      if (error.status === 416) return { content: new Blob(), size: 0 };
      throw error;
    }
  }

  /** Calls `send(replace)`. An earlier release's agent always replaces, so there this can only look first. */
  async function creating(path, replace, send, signal) {
    if (replace) return send(true);
    if (!(await agreement)) {
      try {
        return await send(false);
      } catch (error) {
        if (error.details?.reason !== "agent_too_old") throw error;
        if (!(await (agreement ??= agreesToWeakerCheck()))) throw error;
      }
    }
    if (await stat(path, signal)) throw new ApiError(`${path} exists`, 409, { reason: "EEXIST" });
    return send(true);
  }

  function move(from, to, replace) {
    return creating(to, replace, (replace) => post("rename", { old_path: from, new_path: to, replace }));
  }

  function write(path, body, { replace, ...options }) {
    const send = (replace) =>
      upload("PUT", route, { query: `${pathQuery(path)}&parents=false&replace=${replace}`, body, ...options });
    return creating(path, replace, send, options.signal);
  }

  const read = async (from, path, most) => bodyOf(await request("GET", from, { query: pathQuery(path) }), most);

  return {
    stat,
    readStart,
    move,
    write,
    readFile: (path, most) => read(route, path, most),
    readArchive: (path, most) => read(`${route}/archive`, path, most),
    list: (path, options) => post("list", { path, passive: true, ...options }),
    makeDirectory: (path) => post("mkdir", { path, parents: false }),
    remove: (path, recursive) => post("remove", { path, recursive }),
  };
}

/** The guest chooses the length, and an archive states none, so this counts. */
async function bodyOf(response, most) {
  const [reader, parts] = [response.body.getReader(), []];
  const stated = Number(response.headers.get("Content-Length"));
  const cutShort = () => {
    throw new ApiError("The transfer was cut short: the file shrank, or the sandbox or the connection stopped.");
  };
  for (let size = 0; Math.max(size, stated) <= most; size += parts.at(-1).length) {
    const { done, value } = await reader.read().catch(cutShort);
    // With no type that a browser would show.
    if (done) return new Blob(parts, { type: "application/octet-stream" });
    parts.push(value);
  }
  await reader.cancel().catch(() => {});
  throw new ApiError(`The console downloads up to ${bytes(most)}. Use space cp for this one.`);
}
