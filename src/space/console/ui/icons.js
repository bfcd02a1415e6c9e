// Line icons, on a grid of 24.

import { svg } from "../core/dom.js";

const ring = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

const PATHS = {
  activity: "M4 4v16h16M8 15l4-5 3 3 5-7",
  box: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  building: "M5 21V3h10v18M15 9h4v12M3 21h18M9 7h2M9 11h2M9 15h2",
  camera: `M3 7h4l2-3h6l2 3h4v13H3z${ring(12, 13, 3.5)}`,
  check: "M5 12.5l4.5 4.5L19 7",
  clock: `${ring(12, 12, 9)}M12 7v5l3 2`,
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  disk: "M4 6c0-4 16-4 16 0v12c0 4-16 4-16 0zM4 6c0 4 16 4 16 0M4 12c0 4 16 4 16 0",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  file: "M6 3h8l5 5v13H6zM14 3v5h5",
  flag: "M6 21V4h12l-3 4.5 3 4.5H6",
  folder: "M3 5h6l2 3h10v11H3z",
  fork: `${ring(6, 5, 2)}${ring(18, 5, 2)}${ring(12, 19, 2)}M6 7v4h12V7M12 11v6`,
  globe: `${ring(12, 12, 9)}M3 12h18M12 3c-5 5-5 13 0 18c5-5 5-13 0-18`,
  key: `${ring(8, 16, 4)}M11 13l9-9M16 8l3 3`,
  keyboard: "M3 6h18v12H3zM7 10h.1M12 10h.1M17 10h.1M8 14h8",
  layers: "M12 3l9 5-9 5-9-5zM3 12.5l9 5 9-5M3 16.5l9 5 9-5",
  leave: "M10 4H5v16h5M15 8l4 4-4 4M19 12H9",
  list: "M9 6h11M9 12h11M9 18h11M4.5 6h.1M4.5 12h.1M4.5 18h.1",
  lock: "M5 11h14v10H5zM8 11V7a4 4 0 0 1 8 0v4",
  menu: "M4 6h16M4 12h16M4 18h16",
  moon: "M20 14.5A8.5 8.5 0 1 1 9.5 4a7 7 0 0 0 10.5 10.5z",
  more: `${ring(5, 12, 0.8)}${ring(12, 12, 0.8)}${ring(19, 12, 0.8)}`,
  pause: "M9 5v14M15 5v14",
  pencil: "M4 20l1-5L16 4l4 4L9 19zM13 7l4 4",
  play: "M7 4.5v15L19 12z",
  plus: "M12 5v14M5 12h14",
  refresh: "M20 12a8 8 0 1 1-2.5-5.8L20 9M20 4v5h-5",
  search: `${ring(11, 11, 6.5)}M16 16l4.5 4.5`,
  server: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5h.1M8 16.5h.1",
  stop: "M6 6h12v12H6z",
  terminal: "M5 7l5 5-5 5M13 17h6",
  theme: `${ring(12, 12, 9)}M12 3v18M12 8l6-2.5M12 13l8.5-3.5M12 18l8.5-3.5`,
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  undo: "M4 12a8 8 0 1 0 2.5-5.8L4 9M4 4v5h5",
  upload: "M12 16V5M7 9l5-5 5 5M5 20h14",
  user: `${ring(12, 8, 4)}M4 21c0-8 16-8 16 0`,
  warning: "M12 4l9 16H3zM12 10v4M12 17v.1",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": true }, svg("path", { d: PATHS[name] }));
