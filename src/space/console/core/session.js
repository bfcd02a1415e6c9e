// Who is signed in. The token is in the origin's storage, not in a cookie, so no other site's request carries it.

import { call, credentials, get } from "./api.js";

const KEY = "space.token";
const ROLES = ["read-only", "member", "admin"];

/** It has the `identity`, and tells when the sign-in has `ended`. */
export const session = new EventTarget();

export const can = (role) => ROLES.indexOf(session.identity.role) >= ROLES.indexOf(role);

/** With the link's code, or the token from before. False if there is neither. */
export async function signIn() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code !== null) {
    history.replaceState(null, "", location.pathname);
    localStorage.setItem(KEY, (await call("POST", "sign-in", { body: { code } })).token);
  }
  credentials.token = localStorage.getItem(KEY);
  if (credentials.token) session.identity = await get("whoami");
  return Boolean(credentials.token);
}

export async function signOut() {
  // First, while the token can still close the terminal.
  const closing = [];
  session.dispatchEvent(new CustomEvent("ending", { detail: closing }));
  await Promise.all(closing);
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
