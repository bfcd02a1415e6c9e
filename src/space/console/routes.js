// Every page: its address, and its entry in the menu.

import { activityPage } from "./pages/activity.js";
import { buildPage } from "./pages/build.js";
import { capacityPage } from "./pages/capacity.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { secretsPage } from "./pages/secrets.js";
import { templatesPage } from "./pages/templates.js";
import { sandboxPage } from "./sandbox/page.js";

/** `:sbx` in a `path` is an id with that prefix. With `hasTabs` a tab's name may follow, which the page shows by
 * itself. A page is in the `menu`, or `under` the path of one that is. The menu's `key` is the one after g, and only
 * operators see the group Operator. */
export const ROUTES = [
  { path: "", page: sandboxesPage, menu: { label: "Sandboxes", icon: "box", key: "s" } },
  { path: "sandboxes/:sbx", page: sandboxPage, under: "", hasTabs: true },
  { path: "templates", page: templatesPage, menu: { label: "Templates", icon: "layers", key: "t" } },
  { path: "builds/:bld", page: buildPage, under: "templates" },
  { path: "secrets", page: secretsPage, menu: { label: "Secrets", icon: "key", key: "e" } },

  {
    path: "activity",
    page: activityPage,
    menu: { group: "Organization", label: "Activity", icon: "activity", key: "a" },
  },

  {
    path: "capacity",
    page: capacityPage,
    menu: { group: "Operator", label: "Pools and nodes", icon: "server", key: "p" },
  },
];
