// The API's messages are for programmers: they name JSON fields, and some come from its validation library.

const REWORDINGS = [
  [/^Field required$/, "this is needed"],
  [/^Input should be less than or equal to /, "must be at most "],
  [/^Input should be greater than or equal to /, "must be at least "],
  [/^Input should be greater than /, "must be more than "],
  [/^Input should be a valid integer.*/, "must be a whole number"],
  [/^Input should be (?:a valid (?=\w))/, "must be a "],
  [/^Input should be /, "must be "],
  [/^(?:String|List) should have at least 1 (?:character|item)\b.*/, "must not be empty"],
  [/^(?:String|List|Dictionary|Value) should have (at \w+ \d+ \w+).*/, "must have $1"],
  [/^String should match pattern .*/, "has characters that are not allowed here"],
  [/^the text must /, "must "],
];

const QUOTA = /quota for (\w+) is (\d+), and this would make (\d+)/;
const UNITS = { sandboxes: "sandboxes", vcpu: "vCPUs", memory_mib: "MiB of memory", storage_mib: "MiB of storage" };

const plainQuota = (_, name, most, wanted) => `quota is ${most} ${UNITS[name] ?? name}, and this would make ${wanted}`;

/** With a full stop, and a capital unless that would misspell a name. */
function sentence(text) {
  const begun = text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase());
  return /[.?!]$|\n/.test(begun) ? begun : `${begun}.`;
}

/** What to show `beside` the `field` that a message is about, and what to show `alone`. */
export function reworded(message, field) {
  const [, named, entry, rest] = message.match(/^([a-z][\w.]*)(?:, entry (\d+))?(?::| (?=must )) ?(.*)/s) ?? [];
  if (!field || !named || !field.split(".").includes(named.split(".").at(-1))) {
    const whole = sentence(message.replace(QUOTA, plainQuota));
    return { beside: whole, alone: whole };
  }
  const why = REWORDINGS.reduce((text, [pattern, plain]) => text.replace(pattern, plain), rest);
  const beside = sentence(entry ? `entry ${entry}: ${why}` : why);
  const label = named.split(".").at(-1).replaceAll("_", " ").replace(/ mib$/, " (MiB)");
  const alone = `${label[0].toUpperCase()}${label.slice(1)}${why.startsWith("must ") ? "" : ":"} ${why}`;
  return { beside, alone: named.startsWith("network_policy") ? sentence(why) : sentence(alone) };
}
