// The console's main pages.

import { session } from "../core/session.js";

const SECTIONS = [
  { id: "sandboxes", label: "Sandboxes", href: "#/", icon: "box", key: "s" },
  { id: "templates", label: "Templates", href: "#/templates", icon: "layers", key: "t" },
  { id: "secrets", label: "Secrets", href: "#/secrets", icon: "key", key: "e" },
  { id: "activity", label: "Activity", href: "#/activity", icon: "activity", key: "a" },
  {
    id: "capacity",
    label: "Pools and nodes",
    href: "#/capacity",
    icon: "server",
    key: "p",
    needsOperator: true,
  },
];

export const sections = () =>
  SECTIONS.filter((section) => !section.needsOperator || session.identity.is_operator);
