// Who is signed in. The token is in the origin's storage, not in a cookie, so no other site's request carries it.

import { call, credentials, get } from "./api.js";

const KEY = "space.token";
const ROLES = ["read-only", "member", "admin"];

/** It has the `identity`, and tells when the sign-in has `ended`. */
export const session = new EventTarget();

export const can = (role) => ROLES.indexOf(session.identity.role) >= ROLES.indexOf(role);

/** Why the key cannot do what takes this role, or "operator". Undefined if it can. It suits a control's `off`. */
export function needs(role) {
  if (role === "operator") return session.identity.is_operator ? undefined : "This needs an operator's key.";
  return can(role) ? undefined : `This needs the role ${role}. Your key's is ${session.identity.role}.`;
}

/** With the link's code, or the token from before. Returns the `identity`, if either works, and any `linkProblem`.
 * `agreesToSwitch` gets two identities: any site can send a browser to a link of its own. */
export async function signIn(agreesToSwitch) {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  let linkProblem;
  if (code !== null) {
    history.replaceState(null, "", location.pathname);
    try {
      await useLink(code, agreesToSwitch);
    } catch (error) {
      if (!(error.status >= 400 && error.status < 500)) throw error;
      linkProblem = error.message;
    }
  }
  credentials.token = localStorage.getItem(KEY);
  if (credentials.token) session.identity = await get("whoami");
  return { identity: session.identity, linkProblem };
}

async function useLink(code, agreesToSwitch) {
  const offered = (await call("POST", "sign-in", { body: { code } })).token;
  const held = localStorage.getItem(KEY);
  const before = held && (await callAs(held, "GET", "whoami"));
  const after = await callAs(offered, "GET", "whoami");
  const switches = !before || nameOf(before) === nameOf(after) || (await agreesToSwitch(before, after));
  if (switches) localStorage.setItem(KEY, offered);
  if (before) await callAs(switches ? held : offered, "POST", "sign-out");
}

export const nameOf = (identity) => `${identity.organization}/${identity.project}/${identity.key_name}`;

/** Null if the token is no longer valid. */
async function callAs(token, method, path) {
  try {
    return await call(method, path, { headers: { Authorization: `Bearer ${token}` } });
  } catch (error) {
    if (error.status === 401) return null;
    throw error;
  }
}

export async function signOut() {
  // It cuts the page's streams, and a request that follows may be refused before this one is answered.
  credentials.onRefused = () => end();
  await call("POST", "sign-out");
  end();
}

function end(why) {
  if (localStorage.getItem(KEY) === credentials.token) localStorage.removeItem(KEY);
  credentials.token = null;
  session.dispatchEvent(new CustomEvent("ended", { detail: why }));
}

credentials.onRefused = () => end("Your sign-in has expired, or its key was revoked.");
// Another tab has signed in or out.
addEventListener("storage", (event) => event.key === KEY && location.reload());
