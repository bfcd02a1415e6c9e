/** Makes the connections for requests and WebSockets alike, through the environment's proxy and with its authorities. */

import { readdirSync, readFileSync } from "node:fs";
import type { Socket } from "node:net";
import { networkInterfaces } from "node:os";
import { join } from "node:path";
import { unescape as percentDecode } from "node:querystring";
import { createSecureContext, type SecureContext } from "node:tls";
import { buildConnector, Client } from "undici";
import { errnoOf, HostError, InvalidRequest } from "../errors.js";

const CONNECT_TIMEOUT_MS = 10_000;

/** No connection could be made, so the server has seen nothing of the request. */
export class NeverSent extends Error {}

export class Connector {
  readonly #direct: buildConnector.connector;

  /** Throws now if the variables for these URLs are wrong, and not at each attempt. */
  constructor(urls: string[]) {
    const used = urls.map((url) => new URL(url)).flatMap((url) => [url, proxyFor(url)]);
    const secureContext = used.some((url) => url?.protocol === "https:") ? authorities() : undefined;
    this.#direct = buildConnector({ timeout: CONNECT_TIMEOUT_MS, allowH2: false, secureContext });
  }

  async connect(url: URL): Promise<Socket> {
    const proxy = proxyFor(url);
    try {
      const tunnel = proxy && (await this.#tunnel(proxy, url));
      if (tunnel && url.protocol === "http:") return tunnel;
      const target = { hostname: hostOf(url), host: url.host, protocol: url.protocol, port: url.port };
      return await new Promise((resolve, reject) => {
        this.#direct({ ...target, httpSocket: tunnel }, (error, socket) => (error ? reject(error) : resolve(socket)));
      });
    } catch (error) {
      throw new NeverSent(reasonOf(error) + (proxy ? ` (through the proxy ${proxy.host})` : ""));
    }
  }

  async #tunnel(proxy: URL, url: URL): Promise<Socket> {
    const client = new Client(proxy.origin, { connect: this.#direct, headersTimeout: CONNECT_TIMEOUT_MS });
    const host = `${url.hostname}:${portOf(url)}`;
    const login = Buffer.from(percentDecode(`${proxy.username}:${proxy.password}`)).toString("base64");
    const headers = { host, ...(proxy.username && { "proxy-authorization": `Basic ${login}` }) };
    try {
      const { statusCode, socket } = await client.connect({ path: host, headers });
      if (statusCode === 200) return socket as Socket;
      socket.on("error", () => {}).destroy();
      throw new Error(`the proxy answered ${statusCode}`);
    } finally {
      await client.close();
    }
  }
}

/** Only the message is kept of a library's error, whose other fields may hold what was sent. */
export function reasonOf(error: unknown): string {
  if (error instanceof AggregateError) return reasonOf(error.errors[0]);
  if (error instanceof Error) return error.cause instanceof Error ? reasonOf(error.cause) : error.message;
  return String(error);
}

function proxyFor(url: URL): URL | undefined {
  const variable = (name: string) => (process.env[name] ?? process.env[name.toUpperCase()])?.trim();
  const text = variable(url.protocol === "https:" ? "https_proxy" : "http_proxy") || variable("all_proxy");
  // A proxy must not be handed the key of a server on this machine.
  if (!text || isThisMachine(hostOf(url)) || isExempt(url, variable("no_proxy") ?? "")) return undefined;
  const proxy = text.includes("://") ? text : `http://${text}`;
  if (!/^https?:/i.test(proxy) || !URL.canParse(proxy)) {
    throw new InvalidRequest("the proxy's URL must look like http://proxy.example.com:3128");
  }
  return new URL(proxy);
}

function isExempt(url: URL, noProxy: string): boolean {
  const names = [hostOf(url), url.hostname, `${url.hostname}:${portOf(url)}`];
  return noProxy
    .toLowerCase()
    .split(/[\s,]+/)
    .map((entry) => entry.replace(/^\*?\./, ""))
    .some((entry) => entry === "*" || (entry && names.some((name) => `.${name}`.endsWith(`.${entry}`))));
}

function isThisMachine(host: string): boolean {
  if (/^(127(\.\d+){3}|0\.0\.0\.0|::1?|(.*\.)?localhost)$/.test(host)) return true;
  return Object.values(networkInterfaces()).some((addresses) => addresses?.some(({ address }) => address === host));
}

function hostOf(url: URL): string {
  return url.hostname.replace(/^\[(.*)\]$/, "$1");
}

function portOf(url: URL): string {
  return url.port || (url.protocol === "https:" ? "443" : "80");
}

/** Returns undefined for those of Node.js. */
function authorities(): SecureContext | undefined {
  const { SSL_CERT_FILE: file, SSL_CERT_DIR: directory } = process.env;
  // OpenSSL finds a directory's certificates by their hashes, and trusts no other file there.
  const hashed = (path: string) => readdirSync(path).filter((name) => /^[0-9a-f]{8}\.\d+$/.test(name));
  try {
    const paths = file ? [file] : directory && hashed(directory).map((name) => join(directory, name));
    return paths ? createSecureContext({ ca: paths.map((path) => readFileSync(path)) }) : undefined;
  } catch (error) {
    throw new HostError(`cannot read ${file ? "SSL_CERT_FILE" : "SSL_CERT_DIR"}: ${errnoOf(error) ?? reasonOf(error)}`);
  }
}
