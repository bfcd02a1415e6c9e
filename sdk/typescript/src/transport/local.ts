/** Finds the server on this machine: the user's own if that is up, and otherwise root's. */

import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { readFileSync, realpathSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { errnoOf, HostError, ServiceUnavailable } from "../errors.js";
import { decodeSaved } from "../text.js";

const ADVICE = "set SPACE_API_URL and SPACE_API_KEY";
const LOCKED = 75;

export interface Login {
  url: string;
  apiKey: string;
}

export function localLogin(givenKey: string | undefined): Login {
  // On Windows, any user could put a URL where a server's would be.
  if (process.platform !== "linux") {
    throw new ServiceUnavailable(`no server is configured, and one runs only on Linux: ${ADVICE}`);
  }
  return (process.geteuid?.() ? ownLogin(givenKey) : undefined) ?? rootsLogin(givenKey);
}

export function usersDirectory(variable: string, fallback: string): string {
  return join(process.env[variable] || join(homedir(), fallback), "space");
}

/** Returns undefined if the file is missing, and throws if it cannot be read. */
export function readIfPresent(path: string): string | undefined {
  try {
    return decodeSaved(readFileSync(path)) ?? "";
  } catch (error) {
    const errno = errnoOf(error);
    if (errno === "ENOENT" || errno === "ENOTDIR") return undefined;
    throw new HostError(`cannot read ${path}: ${errno}`);
  }
}

function ownLogin(givenKey: string | undefined): Login | undefined {
  const settings = join(usersDirectory("XDG_CONFIG_HOME", ".config"), "space.toml");
  const dataDir = dataDirOf(settings, usersDirectory("XDG_DATA_HOME", ".local/share"));
  const urlFile = join(dataDir, "run/url");
  const url = readIfAllowed(urlFile);
  // The file outlasts a reboot, after which another user may be listening there. A running server keeps it locked.
  const probe = ["--nonblock", "--shared", `--conflict-exit-code=${LOCKED}`, urlFile, "true"];
  if (!url || spawnSync("flock", probe, { stdio: "ignore" }).status !== LOCKED) return undefined;
  return { url, apiKey: givenKey || (readIfPresent(join(dataDir, "api-key")) ?? "") };
}

function rootsLogin(givenKey: string | undefined): Login {
  const dataDir = dataDirOf("/etc/space/space.toml", "/var/lib/space");
  const runtimeDir = `/run/space/${createHash("sha256").update(dataDir).digest("hex").slice(0, 12)}`;
  const url = readIfPresent(`${runtimeDir}/url`);
  if (url === undefined) {
    throw new ServiceUnavailable("no server is up here: run `space up --detach`, or set SPACE_API_URL");
  }
  if (!url) throw new ServiceUnavailable(`this host is only a node of a cluster: ${ADVICE}`);
  const apiKey = givenKey || readIfAllowed(join(dataDir, "api-key")) || readIfAllowed(`${runtimeDir}/group-key`);
  if (!apiKey) throw new HostError(`only root and the group \`space\` can read this server's API keys; ${ADVICE}`);
  return { url, apiKey };
}

function dataDirOf(usualSettings: string, usual: string): string {
  const named = process.env.SPACE_DATA_DIR;
  const settings = process.env.SPACE_CONFIG || usualSettings;
  // Reading that setting would take a TOML parser, and ignoring it could find another server.
  if (!named && /^[ \t"']*data[-_]dir\b/im.test(readIfAllowed(settings) ?? "")) {
    throw new HostError(`${settings} sets data_dir: put the same in SPACE_DATA_DIR, or ${ADVICE}`);
  }
  const path = resolve((named || usual).replace(/^~(?=\/|$)/, homedir));
  try {
    return realpathSync(path);
  } catch {
    return path;
  }
}

function readIfAllowed(path: string): string | undefined {
  try {
    return readIfPresent(path);
  } catch {
    return undefined;
  }
}
