// Destinations as text, in the form that an allow list takes.

export function hostOf({ name, address, port }) {
  if (name) return [null, 80, 443].includes(port) ? name : withPorts(name, port);
  return address && withPorts(address, port);
}

export function textOf({ ip, cidr, domain, wildcard_domain: wildcard, ports }) {
  const host = ip ?? cidr ?? domain ?? wildcard;
  return ports ? withPorts(host, ports) : host;
}

/** Without brackets, a port would be read as the last group of an IPv6 address. */
function withPorts(host, ports) {
  return `${host.includes(":") ? `[${host}]` : host}:${ports}`;
}
