// Draws the plots and the sortable tables when they are first shown, so that a long page opens
// quickly. Text from the data is only ever set as text.
"use strict";

const COLOURS = 7, ROWS_AT_FIRST = 15, ROWS_AT_A_CLICK = 100;
// Series also differ in their marks and dashes, for readers who cannot tell the colours apart.
const MARKS = [
  "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0", "m-3-3h6v6h-6z", "m0-4.5l4 7.5h-8z",
  "m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z", "m0 4.5l4-7.5h-8z", "m-1.2-4h2.4v2.8h2.8v2.4h-2.8v2.8h-2.4v-2.8h-2.8v-2.4h2.8z",
];
const DASHES = ["none", "6 3", "2 3", "8 3 2 3"];

function element(tag, attributes = {}, ...children) {
  const made = ["svg", "path", "text", "title"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const dataOf = (holder) => (holder.data ??= JSON.parse(holder.querySelector("script").textContent));
const show = (holder, ...parts) => holder.replaceChildren(...parts);
const tickText = (value) => value.toLocaleString("en", {
  notation: value >= 1e5 ? "compact" : "standard", maximumSignificantDigits: 4,
}).replace("B", "G");

// Plots

function roundTicks(low, high, log) {
  const ticks = [];
  if (log && high / low > 4) {
    const first = Math.floor(Math.log10(low)), last = Math.ceil(Math.log10(high));
    const factors = high / low > 200 ? [1] : [1, 2, 5], stride = Math.ceil((last - first) / 7);
    for (let power = first; power <= last; power += stride) {
      ticks.push(...factors.map((factor) => factor * 10 ** power));
    }
  } else {
    const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
    const step = Math.max(unit * [1, 2, 5, 10].find((x) => (high - low) / (x * unit) <= 5), log ? 0 : 1);
    for (let count = Math.ceil(low / step); count * step <= high; count++) ticks.push(count * step || 0);
  }
  return ticks.filter((tick) => low <= tick && tick <= high).map((tick) => [tick, tickText(tick)]);
}

// Maps values to pixels, with a margin around the values.
function scale(axis, values, from, to) {
  const [there, back] = axis.log ? [Math.log, Math.exp] : [(x) => x, (x) => x];
  let low = there(values.reduce((a, b) => Math.min(a, b))), high = there(values.reduce((a, b) => Math.max(a, b)));
  const margin = Math.max((high - low) * 0.05, 0.05);
  low -= margin;
  high += margin;
  const at = (value) => +(from + (there(value) - low) / (high - low) * (to - from)).toFixed(1);
  return {at, ticks: axis.ticks?.length ? axis.ticks : roundTicks(back(low), back(high), axis.log)};
}

function look(series, position) {
  const number = series.style ?? position, isRing = series.shape === "rings";
  const colour = isRing ? "var(--faint)" : `var(--c${number % COLOURS})`;
  return {
    line: {fill: "none", stroke: colour, "stroke-width": 1.8, "stroke-dasharray": DASHES[number % DASHES.length]},
    mark: isRing ? {fill: "transparent", stroke: colour} : {fill: colour, opacity: series.opacity ?? 1},
    outline: MARKS[isRing ? 0 : number % MARKS.length],
    hasLine: ["line", "steps"].includes(series.shape),
  };
}

function legend(allSeries) {
  const keys = allSeries.map((series, position) => {
    const {line, mark, outline, hasLine} = look(series, position);
    const sample = element("path", hasLine ? {...line, d: "M0 7h24"} : {...mark, d: `M12 7${outline}`});
    return series.name && element("span", {}, element("svg", {width: 24, height: 14}, sample), series.name);
  });
  return element("p", {class: "legend"}, ...keys);
}

function chart({title, x, y, series}, width, height) {
  // A parameter's words must all be shown, so they are slanted where they would touch.
  const longest = 7 * Math.max(0, ...x.ends ? x.ticks.map(([, text]) => text.length) : []);
  const isSlanted = longest > 28 && longest * x.ticks.length > width - 68;
  const left = 58, top = 8, right = width - 10, bottom = height - 38;
  height += isSlanted ? 0.6 * longest : 0;
  const points = series.flatMap((each) => each.points);
  const xs = scale(x, [...points.map((point) => point[0]), ...x.ends ?? []], left, right);
  const ys = scale(y, points.map((point) => point[1]), bottom, top);
  const label = (text, attributes) => element("text", {"text-anchor": "middle", ...attributes}, text);
  const svg = element("svg", {width, height, role: "img", "aria-label": title});
  for (const [value, text] of ys.ticks) {
    svg.append(element("path", {d: `M${left} ${ys.at(value)}H${right}`, stroke: "var(--line)"}));
    svg.append(label(text, {x: left - 5, y: ys.at(value) + 4, "text-anchor": "end"}));
  }
  let free = 0;
  for (const [value, text] of xs.ticks) {
    // A label that would touch the one before it is left out.
    const half = isSlanted ? 8 : 3.5 * text.length + 2, middle = Math.min(xs.at(value), width - half);
    svg.append(element("path", {d: `M${xs.at(value)} ${bottom}v4`, stroke: "var(--faint)"}));
    if (middle - half < free) continue;
    const slanted = {"text-anchor": "end", transform: `translate(${middle + 4} ${bottom + 13}) rotate(-40)`};
    svg.append(label(text, isSlanted ? slanted : {x: middle, y: bottom + 17}));
    free = middle + half;
  }
  svg.append(element("path", {d: `M${left} ${bottom}H${right}`, stroke: "var(--faint)"}));
  svg.append(label(x.label, {x: (left + right) / 2, y: height - 4}));
  svg.append(label(y.label, {transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)`}));
  series.forEach((each, position) => {
    const {line, mark, outline, hasLine} = look(each, position);
    const places = each.points.map(([a, b]) => [xs.at(a), ys.at(b)]);
    if (hasLine) {
      const step = ([a, b], at) => (!at ? `M${a} ${b}` : each.shape === "steps" ? `H${a}V${b}` : `L${a} ${b}`);
      svg.append(element("path", {...line, d: places.map(step).join("")}));
    } else if (each.points[0]?.length > 2) {
      places.forEach(([a, b], at) => svg.append(element(
        "path", {...mark, d: `M${a} ${b}${outline}`}, element("title", {}, each.points[at][2]),
      )));
    } else {
      svg.append(element("path", {...mark, d: places.map(([a, b]) => `M${a} ${b}${outline}`).join("")}));
    }
  });
  return svg;
}

function drawPlot(holder) {
  const plot = dataOf(holder);
  show(holder, legend(plot.series), chart(plot, holder.clientWidth, 230));
}

function drawColumns(holder) {
  const {columns, rows, marked} = dataOf(document.getElementById(holder.dataset.of));
  const grid = element("div", {class: "plots"});
  const plots = columns.flatMap(({name, levels, plotted}, column) => {
    // Spread the marks of one value sideways, so that they do not hide each other.
    const point = (row, at) => [row[column] + (at * 0.618 % 1 - 0.5) * 0.5, row[plotted]];
    const points = plotted === null ? [] : rows.map(point), timed = (point) => point?.[1] > 0;
    if (!points.some(timed)) return [];
    const series = [
      {name: "trial", points: points.filter(timed), opacity: 0.55},
      {name: "winner", points: [points[marked]].filter(timed)},
    ];
    const ticks = levels.map((text, at) => [at, text.slice(0, 16)]), ends = [-0.4, levels.length - 0.6];
    const y = {label: columns[plotted].name, log: true};
    const cell = grid.appendChild(element("div"));
    return [[cell, {title: `${y.label} by ${name}`, x: {label: name, ticks, ends}, y, series}]];
  });
  if (!plots.length) return show(holder, element("p", {}, "No parameter varied."));
  show(holder, legend(plots[0][1].series), grid);
  for (const [cell, plot] of plots) cell.append(chart(plot, cell.clientWidth, 180));
}

// Tables

// Each word must hold: "vec=4", "time<2" and the like, or any text in the row.
function rowFilter(text, columns, cell) {
  const tests = text.toLowerCase().replace(/\s*(!=|[<>]=?|=)\s*/g, "$1").split(/\s+/).filter(Boolean).map((word) => {
    const [, name, sign, wanted] = word.match(/^(.+?)(!=|[<>]=?|=)(.*)$/) ?? [];
    const names = columns.map((column) => column.name.toLowerCase());
    const at = names.includes(name) ? names.indexOf(name) : names.findIndex((own) => own.split(/[ ,]/)[0] === name);
    if (at < 0) return (row) => columns.some((_, column) => cell(row, column).toLowerCase().includes(word));
    return (row) => {
      const own = cell(row, at).toLowerCase(), difference = parseFloat(own) - parseFloat(wanted);
      const isEqual = own === wanted || (own !== "" && +own === +wanted);
      const holds = {"=": isEqual, "!=": !isEqual, "<": difference < 0, ">": difference > 0, "<=": difference <= 0, ">=": difference >= 0};
      return !wanted || holds[sign];
    };
  });
  return (row) => tests.every((test) => test(row));
}

function drawTable(holder) {
  if (holder.querySelector("table")) return;
  const {columns, rows, marked, order} = dataOf(holder);
  const cell = (row, at) => String(columns[at].levels[row[at]] ?? row[at] ?? "");
  let sorted = order, direction = 1, most = ROWS_AT_FIRST;
  const last = columns.findLastIndex(({name}) => !name.includes(" ")), example = `${columns[last].name}=${cell(rows[0], last)}`;
  const input = element("input", {type: "search", "aria-label": "Filter", placeholder: `Filter, as in ${example}`});
  const body = element("tbody"), count = element("p", {class: "aside", "aria-live": "polite"});
  const more = element("button", {type: "button", class: "more"}, "Show more");
  const heads = columns.map((column) => element("th", {}, element("button", {type: "button"}, column.name)));

  function update() {
    // Rows without a value come last in both directions.
    const kept = rows.filter(rowFilter(input.value, columns, cell)).sort(
      (a, b) => (a[sorted] === null) - (b[sorted] === null) || direction * (a[sorted] - b[sorted]),
    );
    show(body, ...kept.slice(0, most).map((row) => element(
      "tr", row === rows[marked] ? {class: "marked"} : {},
      ...columns.map((_, at) => element(at ? "td" : "th", {}, cell(row, at))),
    )));
    heads.forEach((head, at) => head.setAttribute("aria-sort", at !== sorted ? "none" : direction > 0 ? "ascending" : "descending"));
    const winner = kept.includes(rows[marked]) ? " The winner's row is highlighted." : "";
    count.textContent = `Showing ${Math.min(most, kept.length)} of ${kept.length} rows.${winner}`;
    more.hidden = kept.length <= most;
  }

  heads.forEach((head, at) => head.addEventListener("click", () => {
    [direction, sorted] = [at === sorted ? -direction : 1, at];
    update();
  }));
  input.addEventListener("input", update);
  more.addEventListener("click", () => {
    most += ROWS_AT_A_CLICK;
    update();
  });
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body);
  show(holder, input, element("div", {class: "scroll", tabindex: 0}, table), count, more);
  update();
}

// The page

const DRAW = {plot: drawPlot, columns: drawColumns, table: drawTable};

function drawShown(within) {
  for (const holder of within.querySelectorAll("[data-draw]")) {
    if (holder.closest("details:not([open])") || holder.width === holder.clientWidth) continue;
    holder.width = holder.clientWidth;
    DRAW[holder.dataset.draw](holder);
  }
}

function unfoldTarget() {
  const target = document.getElementById(location.hash.slice(1));
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    fold.open = true;
  }
  drawShown(document);
  target?.scrollIntoView();
}

const theme = document.getElementById("theme");
theme.hidden = false;
theme.addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
document.addEventListener("toggle", (event) => drawShown(event.target), true);
addEventListener("resize", () => drawShown(document));
addEventListener("hashchange", unfoldTarget);
unfoldTarget();
