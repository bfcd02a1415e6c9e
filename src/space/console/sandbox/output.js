// Output on its way to a terminal. A browser cannot slow a WebSocket down, so in a flood the oldest is dropped.

const MAX_WAITING_BYTES = 2 ** 20;
// CAN first, which ends any escape sequence that the gap has cut.
const GAP = "\x18\r\n\x1b[0;2m[some output was skipped]\x1b[0m\r\n";

export class Output {
  #terminal;
  #waiting = [];
  #waitingBytes = 0;
  #hasGap = false;
  #isDrawing = false;

  constructor(terminal) {
    this.#terminal = terminal;
  }

  add(bytes) {
    this.#waiting.push(bytes);
    this.#waitingBytes += bytes.length;
    while (this.#waitingBytes > MAX_WAITING_BYTES) {
      this.#waitingBytes -= this.#waiting.shift().length;
      this.noteGap();
    }
    if (!this.#isDrawing) this.#draw();
  }

  noteGap() {
    this.#hasGap = true;
  }

  #draw() {
    const parts = this.#hasGap ? [GAP, ...this.#waiting] : this.#waiting;
    [this.#waiting, this.#waitingBytes, this.#hasGap] = [[], 0, false];
    this.#isDrawing = parts.length > 0;
    const next = () => this.#draw();
    parts.forEach((part, index) => this.#terminal.write(part, index === parts.length - 1 ? next : undefined));
  }
}
