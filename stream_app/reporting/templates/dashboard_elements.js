// DOM helpers, formatting and charts. Text enters the page only through `append`, so it cannot become markup.

const SVG_TAGS = new Set(["svg", "path", "line", "circle", "rect", "text", "title"]);
const TIME_UNITS = [["d", 86400], ["h", 3600], ["min", 60]];

/** Create an element from "tag.class.class", then optionally an object of attributes, then its children. */
function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}
const h = createElement;

/** Replace the children of the element `id` unless they are equal, so that a text selection or open menu survives. */
function updateElement(id, ...children) {
  const element = document.getElementById(id);
  const updated = element.cloneNode();
  updated.append(...children.flat(Infinity).filter(Boolean));
  if (!updated.isEqualNode(element)) element.replaceChildren(...updated.childNodes);
}

/** Give the select `id` the [value, label] `options`, keep its selection if possible, and return its value. */
function updateSelect(id, options) {
  const select = document.getElementById(id);
  const selected = select.value;
  select.hidden = options.length < 2;
  updateElement(id, options.map(([value, label]) => h("option", { value }, label)));
  const value = options.some(([candidate]) => candidate === selected) ? selected : (options[0]?.[0] ?? "");
  if (select.value !== value) select.value = value;
  return select.value;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const formatInteger = (value) => Math.round(value).toLocaleString("en");
const formatNumber = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 }).replace("-", "−");
const formatPercent = (fraction) => `${(100 * fraction).toLocaleString("en", { maximumSignificantDigits: 4 })}%`;
const formatRoundedPercent = (fraction) => `${(100 * fraction).toLocaleString("en", { maximumSignificantDigits: 2 })}%`;
const formatCount = (count, noun, plural = `${noun}s`) => `${formatInteger(count)} ${count === 1 ? noun : plural}`;
const formatSearches = (count) => formatCount(count, "search", "searches");
const formatName = (name) => name.replaceAll("_", " ");
const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function formatDuration(seconds) {
  const [unit, unitSeconds] = TIME_UNITS.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${formatInteger(seconds / unitSeconds)} ${unit}`;
}

function formatLatency(seconds) {
  return seconds >= 2 ? formatDuration(seconds) : `${seconds < 0.01 ? (1000 * seconds).toFixed(1) : formatInteger(1000 * seconds)} ms`;
}

/** `now` is the server's time, since the browser's clock may be wrong. */
function formatRelativeTime(time, now) {
  if (Math.abs(time - now) < 5) return "just now";
  return time > now ? `in ${formatDuration(time - now)}` : `${formatDuration(now - time)} ago`;
}

const createNote = (...children) => h("p.muted", children);
const createBadge = (text, style = "same") => h(`span.badge.${style}`, text);
const createFact = (name, value, ...details) => h("div.row.fact", h("b", name), h("div", value, details.filter(Boolean).map((detail) => h("small", detail))));

/** Return `text` as nodes, with each span in backticks as code. */
const createProse = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

function createCountRows(entries, format = formatInteger) {
  return entries.toSorted((a, b) => b[1] - a[1]).map(([name, count]) => h("div.row.count", h("div", name), h("b", format(count))));
}

/** A line for each of `keys` in `history`, from zero to their peak. A null value leaves a gap. */
function createSparkline(history, keys, format) {
  const peak = Math.max(0, ...history.flatMap((point) => keys.map((key) => point[key] ?? 0)));
  const end = history.at(-1)?.time ?? 0;
  const span = Math.max(30, end - (history[0]?.time ?? 0));
  const buildPath = (key) => history.map((point, index) => {
    const coordinates = `${100 - (100 * (end - point.time)) / span},${1 - point[key] / (peak || 1)}`;
    return point[key] === null ? "" : history[index - 1]?.[key] == null ? `M${coordinates}h0` : `L${coordinates}`;
  });
  return [
    h("svg.sparkline", { viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": true },
      keys.map((key) => h("path", { d: buildPath(key).join("") }))),
    h("small.axis-labels", h("span", `last ${formatDuration(span)}`), peak > 0 && h("span", `peak ${format(peak)}`)),
  ];
}

function createLiftRow(row) {
  const [low, change, high] = row.bar.map((value) => `${50 + 46 * value}%`);
  const role = row.floor ? `floor ${row.floor}` : !row.goal && "not an objective";
  return h("div.row.lift",
    h("div", h("b", row.label), " ", role && h("span.tag", role), h("small", row.meaning)),
    h("div", `${row.before} → ${row.after}`, row.detectable && h("small", `can detect ${row.detectable}`)),
    h(`svg.interval.${row.direction}`, { role: "img", "aria-label": row.direction },
      h("line.zero", { x1: "50%", x2: "50%", y1: -9, y2: 31 }),
      h("line", { x1: low, x2: high, y1: 11, y2: 11 }),
      h("circle", { cx: change, cy: 11, r: 4 })),
    h("div", h(`b.${row.direction}`, row.difference), h("small", row.interval)));
}

/** Return round axis values that cover `min` to `max`. */
function computeTicks(min, max) {
  const rawStep = (max - min || 1) / 3;
  const magnitude = 10 ** Math.floor(Math.log10(rawStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= rawStep);
  const first = Math.floor(min / step);
  return Array.from({ length: Math.max(Math.ceil(max / step) - first, 1) + 1 }, (_, index) => (first + index) * step);
}

/** Each period's change with its interval, and a dashed line for each of `swaps` ({time, label}). */
function createSeriesChart({ points, unit }, swaps, now) {
  const swapBefore = swaps.findLast((swap) => swap.time < points[0].start);
  const periodsSpan = points.at(-1).end - points[0].start;
  const start = swapBefore && points[0].start - swapBefore.time < periodsSpan / 4 ? swapBefore.time : points[0].start;
  const end = Math.max(Math.min(now, points.at(-1).end), swaps.at(-1)?.time ?? 0, start + 1);
  const ticks = computeTicks(Math.min(0, ...points.map((point) => point.low)), Math.max(0, ...points.map((point) => point.high)));
  const toX = (time) => (100 * (Math.min(time, end) - start)) / (end - start);
  const toY = (value) => (100 * (ticks.at(-1) - value)) / (ticks.at(-1) - ticks[0]);
  const getCenter = (point) => (toX(point.start) + toX(point.end)) / 2;
  const formatValue = (value) => `${value > 0 ? "+" : ""}${formatNumber(value)}${unit === "τ" ? " τ" : unit}`;
  const line = points.map((point, index) => `${point.start - points[index - 1]?.end < periodsSpan / 20 ? "L" : "M"}${getCenter(point)},${toY(point.change)}`);
  let labelX = Infinity;
  const markers = swaps.filter((swap) => swap.time >= start).toReversed().map((swap) => {
    const x = toX(swap.time);
    const hasRoom = labelX - x > (innerWidth < 600 ? 45 : 18);
    if (hasRoom) labelX = x;
    const anchor = x > 85 ? "end" : x < 8 ? "start" : "middle";
    return [
      h("line.swap", { x1: `${x}%`, x2: `${x}%`, y1: -4, y2: "100%" }, h("title", swap.label)),
      hasRoom && h("text.swap-label", { x: `${x}%`, y: -8, "text-anchor": anchor }, swap.label),
    ];
  });
  const chart = h("svg.series", { role: "img", "aria-label": "Lift over time" },
    ticks.map((tick) => [
      h(tick ? "line" : "line.zero", { x1: 0, x2: "100%", y1: `${toY(tick)}%`, y2: `${toY(tick)}%` }),
      h("text", { x: -6, y: `${toY(tick)}%`, dy: 4, "text-anchor": "end" }, formatValue(tick)),
    ]),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      points.map((point) => h("rect.band", { x: toX(point.start), width: toX(point.end) - toX(point.start), y: toY(point.high), height: toY(point.low) - toY(point.high) })),
      h("path.line", { d: line.join("") })),
    points.map((point) => h("circle", { cx: `${getCenter(point)}%`, cy: `${toY(point.change)}%`, r: 3 },
      h("title", `${formatValue(point.change)} (${formatValue(point.low)} to ${formatValue(point.high)})`))),
    markers);
  return h("div.plot", chart, h("small.axis-labels", [start, end].map((time) => h("span", formatRelativeTime(time, now)))));
}

/** A column for each of `candidates`: its width is the fraction of searches, and its height the weight of `term`. */
function createWeightRow(term, candidates) {
  const total = sum(candidates.map((candidate) => candidate.searches));
  const peak = Math.max(...candidates.map(({ weights }) => Math.abs(weights[term]))) || 1;
  let x = 0;
  const columns = candidates.map(({ searches, weights }) => {
    const [width, height] = [(100 * searches) / total, (100 * Math.abs(weights[term])) / peak];
    const bounds = { x: `${x}%`, y: `${100 - height}%`, width: `${width}%`, height: `${height}%` };
    x += width;
    const tooltip = h("title", `${formatNumber(weights[term])} for ${formatRoundedPercent(searches / total)} of searches`);
    return h(weights[term] < 0 ? "rect.negative" : "rect", bounds, tooltip);
  });
  const mean = sum(candidates.map(({ searches, weights }) => searches * weights[term])) / total;
  return h("div.row.weight", h("div", term), h("svg.strip", columns), h("div", formatWeight(mean)));
}

const formatWeight = (weight) => (Math.abs(weight) >= 100 ? formatNumber(weight) : weight.toFixed(2).replace("-", "−"));
