/** Which server to talk to. The rules are those of the Python SDK and the command line. */

import { join } from "node:path";
import { HostError, InvalidRequest, NotFound, Unauthorized } from "../errors.js";
import { printable } from "../text.js";
import { type Login, localLogin, readIfPresent, usersDirectory } from "./local.js";

export interface Address extends Login {
  dataPlaneUrl: string;
}

const LOCAL = "local";
const OVERRIDING = ["SPACE_API_URL", "SPACE_API_KEY", "SPACE_API_TOKEN", "SPACE_DATA_DIR"];

/** Looks in the arguments, then the environment or a context, then this machine's installation. */
export function findAddress(givenUrl?: string, givenKey?: string): Address {
  const env = process.env;
  const context = env.SPACE_CONTEXT?.trim().toLowerCase();
  const login = givenUrl ? undefined : savedLogin(context);
  const urlOfEnv = givenUrl || context ? undefined : env.SPACE_API_URL?.trim();
  let url = givenUrl || login?.url || urlOfEnv;
  let apiKey = givenKey || login?.apiKey;
  if (url || !context) apiKey ||= env.SPACE_API_KEY || env.SPACE_API_TOKEN;
  if (!url) ({ url, apiKey } = localLogin(apiKey)); // The local key goes to the local server only.
  apiKey = apiKey?.trim();
  if (!apiKey) throw new Unauthorized("no API key is set: set SPACE_API_KEY");
  // Or fetch would refuse the header, and quote it.
  if (/[^ -~]/.test(apiKey)) throw new Unauthorized("the API key holds characters that no key has");
  return { url: baseOf(url), dataPlaneUrl: baseOf((urlOfEnv && env.SPACE_DATA_PLANE_URL) || url), apiKey };
}

function baseOf(text: string): string {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password || url.search || url.hash) {
    throw new InvalidRequest("the server's URL must look like https://space.example.com or http://127.0.0.1:8080");
  }
  return url.origin + url.pathname.replace(/\/+$/, "").replace(/\/v1$/, "");
}

/** Returns the login that `SPACE_CONTEXT` names, or the current one unless a variable overrides it. */
function savedLogin(named: string | undefined): Login | undefined {
  if (!named && OVERRIDING.some((name) => process.env[name])) return undefined;
  const { current, logins } = readContexts();
  const name = named || current;
  if (name !== LOCAL && !logins.has(name)) {
    const known = printable([LOCAL, ...logins.keys()].join(", "));
    throw new NotFound(`there is no context ${printable(name)}; there are ${known}`);
  }
  return logins.get(name);
}

function readContexts(): { current: string; logins: Map<string, Login> } {
  const path = join(usersDirectory("XDG_CONFIG_HOME", ".config"), "contexts.json");
  const text = readIfPresent(path);
  if (text === undefined) return { current: LOCAL, logins: new Map() };
  try {
    const file: { version: number; current: string; contexts: Record<string, { url: string; api_key: string }> } =
      JSON.parse(text);
    if (file.version > 1) throw new HostError(`${path} was written by a later release; upgrade the SDK`);
    const logins = Object.entries(file.contexts).map(
      ([name, saved]) => [name, { url: saved.url.trim(), apiKey: saved.api_key.trim() }] as const,
    );
    return { current: file.current.trim().toLowerCase(), logins: new Map(logins) };
  } catch (error) {
    // Not the parser's message, which quotes the file.
    throw error instanceof HostError ? error : new HostError(`${path} is damaged; remove it, and log in again`);
  }
}
