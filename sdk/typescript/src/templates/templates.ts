/** Templates. */

import { stat } from "node:fs/promises";
import { errorFrom, NotFound, OperationFailed } from "../errors.js";
import { pack, partsOfFile, unreadable } from "../files/pack.js";
import type { NetworkPolicy } from "../network.js";
import { type Abortable, argvOf, type Command, checkOptions, duration, type Login } from "../options.js";
import { type Decoded, decode, type Schemas } from "../schemas.js";
import { base64Of, bytesOf } from "../text.js";
import type { Http } from "../transport/http.js";
import { orUndo } from "../waiting.js";
import { packerOf, readDockerfile } from "./context.js";
import { followBuild, type OnLog, toStderr } from "./log.js";

const NO_CONTEXT = "this build has no context to copy from";

type Request = Schemas["CreateBuild"];

export type TemplateInfo = Decoded<Schemas["NamedTemplate"]>;

export interface TemplateOptions extends Abortable {
  /** Aborting it cancels the build. */
  signal?: AbortSignal;
  /** Already running in every new sandbox. By default the ENTRYPOINT and CMD; empty for none. */
  startCommand?: Command;
  /** Repeated until it succeeds, before the base snapshot is taken. */
  readyCommand?: Command;
  readyPort?: number;
  readyTimeoutMs?: number;
  /** This and the next three are the defaults for its sandboxes. */
  vcpu?: number;
  memoryMib?: number;
  diskMib?: number;
  defaultNetworkPolicy?: NetworkPolicy;
  /** For RUN. By default, the package mirrors. */
  networkPolicy?: NetworkPolicy;
  /** For registries. They are never stored. */
  logins?: Login[];
  runtime?: string;
  noCache?: boolean;
  /** If false, a name that is taken throws `Conflict`. */
  replace?: boolean;
  /** By default an hour. */
  timeoutMs?: number;
  /** By default the log goes to standard error. */
  onLog?: OnLog;
}

export interface BuildOptions extends TemplateOptions {
  /** Its path. By default the one in the context. */
  dockerfile?: string;
  args?: Readonly<Record<string, string>>;
  target?: string;
  platform?: string;
  /** For `RUN --mount=type=secret`. They are never stored. */
  secrets?: Readonly<Record<string, string | Uint8Array>>;
}

// biome-ignore format: one line for each topic
const TEMPLATE_OPTIONS = [
  "startCommand", "readyCommand", "readyPort", "readyTimeoutMs",
  "vcpu", "memoryMib", "diskMib", "defaultNetworkPolicy",
  "networkPolicy", "logins", "runtime", "noCache", "replace", "timeoutMs", "onLog",
] as const;

/** A method that makes a template returns its digest, or throws `OperationFailed`. */
export class Templates {
  readonly #http: Http;

  /** @internal */
  constructor(http: Http) {
    this.#http = http;
  }

  /** Builds a Dockerfile. `context` is a local directory, which is sent without what `.dockerignore` names. */
  async build(name: string, context: string, options: BuildOptions = {}): Promise<string> {
    checkOptions(options, ...TEMPLATE_OPTIONS, "dockerfile", "args", "target", "platform", "secrets");
    const { args, target, platform, secrets = {} } = options;
    const dockerfile = await readDockerfile(context, options.dockerfile);
    const build_secrets = Object.entries(secrets).map(([id, value]) => ({ id, data_base64: base64Of(bytesOf(value)) }));
    const body = {
      ...bodyOf(name, options),
      dockerfile: dockerfile.text,
      build_args: args,
      target,
      platform,
      build_secrets,
    };
    if (!/^[ \t]*(copy|add)\b|--mount/im.test(dockerfile.text)) {
      try {
        return await this.#run(body, options);
      } catch (error) {
        // An ONBUILD of its base copies from there.
        if (!(error instanceof OperationFailed && error.message.endsWith(NO_CONTEXT))) throw error;
      }
    }
    return this.#run({ ...body, context: await this.#upload(await packerOf(context, dockerfile), options) }, options);
  }

  /** Makes a template from an image in a registry. */
  async pull(name: string, image: string, options: TemplateOptions = {}): Promise<string> {
    checkOptions(options, ...TEMPLATE_OPTIONS);
    return this.#run({ ...bodyOf(name, options), image }, options);
  }

  /** Makes a template from an image's local archive or directory, or from a tar of a root filesystem. */
  async load(name: string, path: string, options: TemplateOptions = {}): Promise<string> {
    checkOptions(options, ...TEMPLATE_OPTIONS);
    const body = bodyOf(name, options);
    const status = await stat(path).catch((error) => Promise.reject(unreadable(path, error)));
    const content = () => (status.isDirectory() ? pack(path) : partsOfFile(path));
    return this.#run({ ...body, archive: await this.#upload(content, options) }, options);
  }

  /** Makes a template from a sandbox's files, without its processes, variables and volumes. */
  async save(name: string, sandboxId: string, options: TemplateOptions = {}): Promise<string> {
    checkOptions(options, ...TEMPLATE_OPTIONS);
    return this.#run({ ...bodyOf(name, options), sandbox_id: sandboxId }, options);
  }

  async list({ signal }: Abortable = {}): Promise<TemplateInfo[]> {
    return decode(await this.#http.list("GET /v1/templates", { signal }));
  }

  /** Gives a template one more name. */
  async tag(template: string, name: string, { signal }: Abortable = {}): Promise<void> {
    await this.#http.call("POST /v1/templates:tag", { body: { template, to: name }, signal });
  }

  /** Removes `NAME:TAG`, `NAME@DIGEST`, or all of `NAME`. Sandboxes and snapshots keep what they use. */
  async delete(template: string, { signal }: Abortable = {}): Promise<void> {
    await this.#http.delete(
      "DELETE /v1/templates/{name}",
      { path: { name: template }, signal },
      // A missing tag or digest is an InvalidRequest, as a malformed one is.
      (error) => error instanceof NotFound || error.message.startsWith("there is no template "),
    );
  }

  /**
   * Removes the variants that have no tag, and the build cache. With `unusedForMs`, it also removes
   * and returns the imported images that have been unused that long.
   */
  async prune(options: Abortable & { unusedForMs?: number } = {}): Promise<string[]> {
    checkOptions(options, "unusedForMs");
    const query = { unused_for: duration(options.unusedForMs, "unusedForMs") };
    return (await this.#http.call("POST /v1/templates:prune", { query, signal: options.signal })).images;
  }

  async #upload(content: () => AsyncIterable<Uint8Array>, { signal }: Abortable): Promise<string> {
    return (await this.#http.call("POST /v1/template-uploads", { content, isSingleUse: true, signal })).digest;
  }

  async #run(body: Request, { onLog = toStderr, signal }: TemplateOptions): Promise<string> {
    const http = this.#http;
    const build = await orUndo(
      http.call("POST /v1/template-builds", { body, once: true, settles: true, signal }),
      signal,
      {
        finish: ({ id }) => followBuild(http, id, onLog, signal),
        undo: ({ id }) => http.call("POST /v1/template-builds/{build_id}:cancel", { path: { build_id: id } }),
      },
    );
    if (build.error || !build.digest) throw new OperationFailed(errorFrom(build.error).message, { build_id: build.id });
    return build.digest;
  }
}

function bodyOf(template: string, options: TemplateOptions): Request {
  const { startCommand, readyCommand, logins, runtime } = options;
  return {
    template,
    start_command: startCommand === undefined ? undefined : argvOf(startCommand || []),
    ready_command: readyCommand && argvOf(readyCommand),
    ready_port: options.readyPort,
    ready_timeout: duration(options.readyTimeoutMs, "readyTimeoutMs"),
    resources: { vcpu: options.vcpu, memory_mib: options.memoryMib, disk_mib: options.diskMib },
    default_network_policy: options.defaultNetworkPolicy as Request["default_network_policy"],
    network_policy: options.networkPolicy as Request["network_policy"],
    logins,
    runtime,
    no_cache: options.noCache,
    replace: options.replace,
    timeout: duration(options.timeoutMs, "timeoutMs"),
  };
}
