// Every page: its address, and its entry in the menu.

import { activityPage } from "./pages/activity.js";
import { auditPage } from "./pages/audit.js";
import { buildPage } from "./pages/build.js";
import { capacityPage } from "./pages/capacity.js";
import { disksPage } from "./pages/disks.js";
import { egressProfilesPage } from "./pages/egress-profiles.js";
import { keysPage } from "./pages/keys.js";
import { organizationsPage } from "./pages/organizations.js";
import { projectsPage } from "./pages/projects.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { secretsPage } from "./pages/secrets.js";
import { snapshotsPage } from "./pages/snapshots.js";
import { templatesPage } from "./pages/templates.js";
import { volumesPage } from "./pages/volumes.js";
import { sandboxPage } from "./sandbox/page.js";

/** `:sbx` in a `path` is an id with that prefix. With `hasTabs` a tab's name may follow, which the page shows by
 * itself. A page is in the `menu`, or `under` the path of one that is. The menu's `key` is the one after g, and only
 * operators see the group Operator. */
export const ROUTES = [
  { path: "", page: sandboxesPage, menu: { label: "Sandboxes", icon: "box", key: "s" } },
  { path: "sandboxes/:sbx", page: sandboxPage, under: "", hasTabs: true },
  { path: "templates", page: templatesPage, menu: { label: "Templates", icon: "layers", key: "t" } },
  { path: "builds/:bld", page: buildPage, under: "templates" },
  { path: "snapshots", page: snapshotsPage, menu: { label: "Snapshots", icon: "camera", key: "c" } },
  { path: "volumes", page: volumesPage, menu: { label: "Volumes", icon: "disk", key: "v" } },
  { path: "secrets", page: secretsPage, menu: { label: "Secrets", icon: "key", key: "e" } },

  {
    path: "activity",
    page: activityPage,
    menu: { group: "Organization", label: "Activity", icon: "activity", key: "a" },
  },
  {
    path: "projects",
    page: projectsPage,
    menu: { group: "Organization", label: "Projects", icon: "folder" },
  },
  { path: "keys", page: keysPage, menu: { group: "Organization", label: "Keys", icon: "user", key: "y" } },
  {
    path: "audit",
    page: auditPage,
    menu: { group: "Organization", label: "Audit log", icon: "list", key: "l" },
  },

  {
    path: "organizations",
    page: organizationsPage,
    menu: { group: "Operator", label: "Organizations", icon: "building", key: "o" },
  },
  {
    path: "capacity",
    page: capacityPage,
    menu: { group: "Operator", label: "Pools and nodes", icon: "server", key: "p" },
  },
  { path: "disks", page: disksPage, menu: { group: "Operator", label: "Disks", icon: "disk" } },
  {
    path: "egress-profiles",
    page: egressProfilesPage,
    menu: { group: "Operator", label: "Egress profiles", icon: "globe" },
  },
];
