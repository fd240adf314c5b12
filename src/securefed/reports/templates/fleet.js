"use strict";
// Users' text enters the page only as text nodes.
const { assets, inputs, problems, cap } = JSON.parse(document.getElementById("data").textContent);
const [RANKED, NO_NUMBER, FAILED, REPAIRED] = [0, 1, 2, 3];
const ROWS_A_PAGE = 50;
const BLUE = "#0072b2";
const FILTERS = {
  all: () => true,
  stale: (asset) => assets.lag[asset] > 0,
  unlike: (asset) => assets.unlike[asset].length > 0,
  empty: (asset) => assets.state[asset] === NO_NUMBER,
  ended: (asset) => assets.state[asset] >= FAILED,
};
const byId = (id) => document.getElementById(id);
const rough = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const exact = new Intl.NumberFormat("en", { maximumSignificantDigits: 7 }).format;
let chosen = [];
let first = 0;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function percent(risk) {
  if (risk === null) return "";
  if (risk > 0.995) return ">99%";
  return risk < 0.001 ? "<0.1%" : `${(100 * risk).toFixed(risk < 0.0995 ? 1 : 0)}%`;
}

function flags(asset) {
  const state = assets.state[asset];
  return [
    state === FAILED && "failed",
    state === REPAIRED && "repaired",
    state === NO_NUMBER && "no prediction",
    state === RANKED && problems[assets.problem[asset]] && "in doubt",
    state < FAILED && FILTERS.stale(asset) && "stale data",
    FILTERS.unlike(asset) && "unusual readings",
  ].filter(Boolean);
}

function interval(asset) {
  const [low, high, rul] = [assets.low[asset], assets.high[asset], assets.rul[asset]];
  if (low === null) return [];
  const x = (life) => `${(100 * life) / cap}%`;
  return [
    `${rough(low)} to ${rough(high)}${high >= cap * 0.9995 ? "+" : ""}`,
    svg("svg", { height: 6, "aria-hidden": true },
      svg("rect", { width: "100%", height: 6, fill: "#e8ecf0" }),
      svg("rect", { x: x(low), width: x(high - low), height: 6, fill: BLUE, opacity: 0.4 }),
      svg("line", { x1: x(rul), x2: x(rul), y2: 6, stroke: BLUE, "stroke-width": 3 })),
  ];
}

function historyChart(asset) {
  const [left, right, top, bottom] = [52, 350, 10, 150];
  const flat = assets.history[asset];
  const all = Array.from({ length: flat.length / 4 }, (_, point) => flat.slice(4 * point, 4 * point + 4));
  const start = all[0][0];
  const x = (point) => left + (right - left) * (start < 1000 ? (point[0] - start) / (1000 - start) : 1);
  const y = (share) => bottom - ((bottom - top) * share) / 1000;
  const line = (points, column) => points.map((point) => `${x(point)},${y(point[column])}`).join(" ");
  // A stretch without a prediction stays a gap.
  const stretches = [[]];
  for (const point of all) point[1] < 0 ? stretches.push([]) : stretches.at(-1).push(point);
  const label = (at, level, anchor, text) => svg("text", { x: at, y: level, "text-anchor": anchor }, text);
  return svg("svg", { viewBox: "0 0 360 185", role: "img", "aria-label": "Predicted life left, by age" },
    svg("polyline", { points: `${left},${top} ${left},${bottom} ${right},${bottom}`, fill: "none", stroke: "#9aa5b1" }),
    ...stretches.flatMap((points) => [
      ...(points.length && points[0][2] >= 0
        ? [svg("polygon", { points: `${line(points, 2)} ${line(points.toReversed(), 3)}`, fill: BLUE, opacity: 0.2 })]
        : []),
      svg("polyline", { points: line(points, 1), fill: "none", stroke: BLUE, "stroke-width": 1.5 }),
      ...points.slice(all.length > 20 ? -1 : 0).map((point) => svg("circle", { cx: x(point), cy: y(point[1]), r: 2.5, fill: BLUE })),
    ]),
    label(left - 4, top + 4, "end", rough(cap)),
    label(left - 4, bottom, "end", "0"),
    label(left, bottom + 15, "start", rough(Number(((assets.age[asset] * start) / 1000).toPrecision(2)))),
    label(right, bottom + 15, "end", rough(assets.age[asset])),
    label((left + right) / 2, bottom + 30, "middle", "life left and its interval, by age"));
}

function reading(value, lowest, highest) {
  if (value === undefined || value === null) return "";
  return ` It reads ${exact(value)}${lowest === null ? "" : `, and training had ${exact(lowest)} to ${exact(highest)}`}.`;
}

function details(asset) {
  const drivers = assets.drivers[asset].map(([input, cost, ...values]) =>
    html("li", {}, html("b", {}, inputs[input]), ` shortens the life by ${rough(cost)}.${reading(...values)}`));
  const unlike = assets.unlike[asset].map(([input, ...values]) =>
    html("li", {}, html("b", {}, inputs[input]), ` is unlike the readings in training.${reading(...values)}`));
  const lag = assets.lag[asset] ? `, which is ${rough(assets.lag[asset])} before the fleet's newest` : "";
  const problem = problems[assets.problem[asset]];
  const words = html("div", {},
    html("p", {}, `Last row: ${assets.time[asset]}${lag}.`),
    problem ? html("p", { class: "warn" }, problem) : "",
    drivers.length || assets.rul[asset] === null ? "" : html("p", {}, "No single input shortens this prediction."),
    html("ul", {}, ...drivers, ...unlike));
  const columns = [...byId("assets").tHead.rows[0].cells].filter((cell) => cell.offsetParent).length;
  return html("tr", { class: "opened" },
    html("td", { colspan: columns }, html("div", { class: "figures" }, historyChart(asset), words)));
}

function row(asset) {
  const isRanked = assets.state[asset] === RANKED;
  const button = html("button", { "aria-expanded": false }, assets.name[asset]);
  const line = html("tr", {},
    html("td", { class: "rank" }, isRanked ? exact(asset + 1) : ""),
    html("td", { class: "words" }, button, " ", ...flags(asset).map((flag) => html("span", { class: "flag" }, flag))),
    html("td", {}, isRanked ? rough(assets.rul[asset]) : ""),
    html("td", {}, ...(isRanked ? interval(asset) : [])),
    html("td", {}, isRanked ? percent(assets.risk[asset]) : ""),
    html("td", { class: "words wide" }, isRanked ? assets.drivers[asset].map(([input]) => inputs[input]).join(", ") : ""));
  button.onclick = () => {
    const wasOpen = button.ariaExpanded === "true";
    button.ariaExpanded = String(!wasOpen);
    if (wasOpen) line.nextSibling.remove();
    else line.after(details(asset));
  };
  return line;
}

function show(from) {
  first = from;
  const page = chosen.slice(first, first + ROWS_A_PAGE);
  byId("assets").tBodies[0].replaceChildren(...page.map(row));
  byId("shown").textContent = page.length
    ? `${exact(first + 1)} to ${exact(first + page.length)} of ${exact(chosen.length)}`
    : "No asset matches.";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + ROWS_A_PAGE >= chosen.length;
}

function choose() {
  const [text, passes] = [byId("search").value.trim().toLowerCase(), FILTERS[byId("filter").value]];
  chosen = [...assets.name.keys()].filter((asset) => passes(asset) && assets.name[asset].toLowerCase().includes(text));
  show(0);
}

function turn(pages) {
  show(first + pages * ROWS_A_PAGE);
  byId("fleet").scrollIntoView();
}

byId("search").oninput = byId("filter").onchange = choose;
byId("previous").onclick = () => turn(-1);
byId("next").onclick = () => turn(1);
byId("fleet").hidden = false;
choose();
byId("assets").querySelector("button").click();
