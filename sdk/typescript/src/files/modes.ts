/** File modes, where this machine's differ from a sandbox's. */

export const ON_WINDOWS = process.platform === "win32";

/** Windows reports 666 for any file, and knows no executable bit. As with Docker, a copy gets 755. */
export function guestMode(mode: number): number {
  return ON_WINDOWS ? (mode & 0o755) | 0o111 : mode;
}

/** Windows cannot replace or remove a read-only file, so a second download would fail. */
export function localMode(mode: number): number {
  return ON_WINDOWS ? mode | 0o200 : mode;
}

export function octal(mode: number): string {
  return mode.toString(8).padStart(3, "0");
}
