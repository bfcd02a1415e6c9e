/** Named disks that outlive sandboxes. */

import { type Abortable, checkOptions } from "./options.js";
import { type Decoded, decode, type Schemas } from "./schemas.js";
import type { Http } from "./transport/http.js";

export type VolumeInfo = Decoded<Schemas["Volume"]>;

export class Volumes {
  readonly #http: Http;

  /** @internal */
  constructor(http: Http) {
    this.#http = http;
  }

  /** Creates an empty volume, by default of 10 GiB. */
  async create(name: string, options: Abortable & { sizeMib?: number } = {}): Promise<VolumeInfo> {
    checkOptions(options, "sizeMib");
    const body = { name, size_mib: options.sizeMib };
    return decode(await this.#http.call("POST /v1/volumes", { body, once: true, signal: options.signal }));
  }

  async get(name: string, { signal }: Abortable = {}): Promise<VolumeInfo> {
    return decode(await this.#http.call("GET /v1/volumes/{name}", { path: { name }, signal }));
  }

  async list({ signal }: Abortable = {}): Promise<VolumeInfo[]> {
    return decode(await this.#http.list("GET /v1/volumes", { signal }));
  }

  /** Enlarges a volume that has no writer. */
  async grow(name: string, sizeMib: number, { signal }: Abortable = {}): Promise<VolumeInfo> {
    return decode(
      await this.#http.call("PATCH /v1/volumes/{name}", { path: { name }, body: { size_mib: sizeMib }, signal }),
    );
  }

  /** Takes a volume from its writer, and keeps its last save. Deleting the writer saves the rest. */
  async release(name: string, { signal }: Abortable = {}): Promise<VolumeInfo> {
    return decode(await this.#http.call("POST /v1/volumes/{name}:release", { path: { name }, signal }));
  }

  async delete(name: string, { signal }: Abortable = {}): Promise<void> {
    await this.#http.delete("DELETE /v1/volumes/{name}", { path: { name }, signal });
  }
}
