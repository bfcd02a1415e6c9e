/** Signals by their numbers in a guest, which runs Linux whatever this machine does. */

import { InvalidRequest } from "../errors.js";

const NUMBERS = {
  SIGHUP: 1,
  SIGINT: 2,
  SIGQUIT: 3,
  SIGABRT: 6,
  SIGKILL: 9,
  SIGUSR1: 10,
  SIGUSR2: 12,
  SIGALRM: 14,
  SIGTERM: 15,
  SIGCONT: 18,
  SIGSTOP: 19,
  SIGTSTP: 20,
  SIGWINCH: 28,
} as const;

export type Signal = keyof typeof NUMBERS | number;

export function numberOf(signal: Signal): number {
  if (typeof signal === "number") return signal;
  if (!Object.hasOwn(NUMBERS, signal)) throw new InvalidRequest(`unknown signal ${signal}; give its number on Linux`);
  return NUMBERS[signal];
}
