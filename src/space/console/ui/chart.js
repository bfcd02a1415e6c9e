// Charts of values over time.

import { fill, h, svg } from "../core/dom.js";

const MARGIN = { left: 62, right: 14, top: 10, bottom: 24 };

/** Each of `series` has a `name`, a `tone`, and `points` of a time in ms and a value. `ticks` are the values to
 * rule, lowest first. Dots are on a logarithmic scale, and areas on a linear one. */
export function chart(label, { series, ticks, format, isDots = false }) {
  const [picture, tip] = [svg("svg", { role: "img", "aria-label": label }), h("div.tip", { hidden: true })];
  const marker = svg("circle.marker", { r: 4.5, visibility: "hidden" });
  const times = series.flatMap(({ points }) => points.map(([at]) => at));
  const to = Math.max(...times);
  const from = Math.min(...times, to - 60_000);
  const scale = isDots ? Math.log10 : Number;
  let placed = [];

  function draw({ width, height }) {
    const [low, high] = [ticks[0], ticks.at(-1)];
    const [right, floor] = [width - MARGIN.right, height - MARGIN.bottom];
    const x = (at) => MARGIN.left + 4 + ((at - from) / (to - from)) * (right - MARGIN.left - 8);
    const share = (value) =>
      (scale(Math.min(Math.max(value, low), high)) - scale(low)) / (scale(high) - scale(low));
    const y = (value) => floor - share(value) * (floor - MARGIN.top);
    const rule = (value) => [
      svg("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ];
    const stamp = (anchor, index) => {
      const at = from + ((to - from) * index) / 2;
      return svg("text", { x: x(at), y: height - 5, "text-anchor": anchor }, clock(at, to - from));
    };
    const spots = series.map(({ name, tone, points }) =>
      points.map(([at, value]) => ({ name, tone, at, value, x: x(at), y: y(value) })),
    );
    const marks = spots.map(
      (own) =>
        own.length > 0 && svg("g", { "data-tone": own[0].tone }, isDots ? own.map(dot) : area(own, floor)),
    );
    placed = spots.flat();
    fill(picture, ticks.map(rule), ["start", "middle", "end"].map(stamp), marks, marker);
  }

  function pointermove(event) {
    const { left, top, width } = picture.getBoundingClientRect();
    const away = (spot) =>
      Math.hypot(spot.x - event.clientX + left, isDots ? spot.y - event.clientY + top : 0);
    const spot = placed.reduce((best, each) => (away(each) < away(best) ? each : best));
    for (const [name, value] of [
      ["cx", spot.x],
      ["cy", spot.y],
      ["visibility", "visible"],
    ])
      marker.setAttribute(name, value);
    fill(tip, h("b", {}, format(spot.value)), ` ${spot.name}, ${clock(spot.at, to - from)}`).hidden = false;
    tip.style.left = `${Math.max(Math.min(spot.x - tip.offsetWidth / 2, width - tip.offsetWidth), 0)}px`;
    tip.style.top = `${spot.y - 38}px`;
  }

  function pointerleave() {
    tip.hidden = true;
    marker.setAttribute("visibility", "hidden");
  }

  const element = h(isDots ? "div.chart.tall" : "div.chart", { pointermove, pointerleave }, picture, tip);
  new ResizeObserver(([entry], observer) =>
    element.isConnected ? draw(entry.contentRect) : observer.disconnect(),
  ).observe(element);
  return element;
}

const dot = (spot) => svg("circle.dot", { cx: spot.x, cy: spot.y, r: 3.5 });

function area(spots, floor) {
  const line = spots.map((spot, index) => `${index ? "L" : "M"}${spot.x} ${spot.y}`).join("");
  return [
    svg("path.area", { d: `${line}V${floor}H${spots[0].x}z` }),
    svg("path.line", { d: line }),
    dot(spots.at(-1)),
  ];
}

function clock(at, spanMs) {
  const day = spanMs > 86_400_000 ? { month: "short", day: "numeric" } : { second: "2-digit" };
  return new Date(at).toLocaleString(undefined, {
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
    ...day,
  });
}
