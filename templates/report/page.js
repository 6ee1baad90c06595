// Draws the plots and the sortable tables when they are first shown, so that a long page opens
// quickly. Text from the data is only ever set as text.
"use strict";

const COLOURS = 7, ROWS_AT_FIRST = 15, ROWS_AT_A_CLICK = 100;
// More marks would hide each other, so a plot of more trials has a box for each value.
const MOST_MARKS = 200, MOST_BOXES = 12;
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

const BOX = {fill: "var(--heat)", stroke: "var(--c0)", "stroke-width": 1.5};

function legend(allSeries) {
  const keys = allSeries.map((series, position) => {
    const {line, mark, outline, hasLine} = look(series, position);
    const plain = hasLine ? {...line, d: "M0 7h24"} : {...mark, d: `M12 7${outline}`};
    const sample = element("path", series.shape === "boxes" ? {...BOX, d: "M6 2h12v10h-12zM6 7h12"} : plain);
    return series.name && series.points.length ? element("span", {}, element("svg", {width: 24, height: 14}, sample), series.name) : "";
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
  const heights = series.flatMap((each) => each.points.flatMap((point) => point.slice(1, each.shape === "boxes" ? 6 : 2)));
  const ys = scale(y, heights, bottom, top);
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
    if (each.shape === "boxes") {
      const half = Math.min(0.35 * (xs.at(1) - xs.at(0)), 16);
      for (const [place, ...times] of each.points) {
        const middle = xs.at(place), [least, low, median, high, most] = times.map(ys.at), side = middle - half;
        const d = `M${middle} ${least}V${low}M${middle} ${high}V${most}M${side} ${low}V${high}h${2 * half}V${low}zM${side} ${median}h${2 * half}`;
        svg.append(element("path", {...BOX, class: "box", d}));
      }
    } else if (hasLine) {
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

// For each place on the axis: the least time, the quartiles and the largest time.
function boxes(points, fair) {
  const times = [], sampled = [];
  points.forEach(([place, time], at) => {
    if (!(time > 0)) return;
    (times[place] ??= []).push(time);
    if (at < fair) (sampled[place] ??= []).push(time);
  });
  return times.flatMap((all, place) => {
    // The rows after the fair sample were picked for their speed, and would pull the box down.
    const sorted = (sampled[place] ?? all).toSorted((a, b) => a - b);
    const quartiles = [0.25, 0.5, 0.75].map((share) => sorted[Math.round(share * (sorted.length - 1))]);
    return [[place, Math.min(...all), ...quartiles, Math.max(...all)]];
  });
}

function drawColumns(holder) {
  const {columns, rows, marked, fair} = dataOf(holder.closest(".card").querySelector("[data-draw=table]"));
  const grid = element("div", {class: "plots"}), hasBoxes = rows.length > MOST_MARKS;
  const plots = columns.flatMap(({name, levels, plotted}, column) => {
    // Neighbouring values share a box if there are many.
    const stride = hasBoxes ? Math.ceil(levels.length / MOST_BOXES) : 1;
    // Spread the marks of one value sideways, so that they do not hide each other.
    const place = (row, at) => (hasBoxes ? Math.floor(row[column] / stride) : row[column] + (at * 0.618 % 1 - 0.5) * 0.5);
    const points = plotted === null ? [] : rows.map((row, at) => [place(row, at), row[plotted]]);
    const timed = (point) => point?.[1] > 0;
    if (!points.some(timed)) return [];
    const series = [
      hasBoxes
        ? {name: "the middle half of the trials with their median, on a line that spans all", points: boxes(points, fair), shape: "boxes"}
        : {name: "trial", points: points.filter(timed), opacity: 0.55},
      {name: "winner", points: [points[marked]].filter(timed)},
    ];
    const firsts = levels.filter((_, at) => at % stride === 0);
    const ticks = firsts.map((text, at) => [at, text.slice(0, 16) + (stride > 1 ? "…" : "")]), ends = [-0.4, firsts.length - 0.6];
    const y = {label: columns[plotted].name, log: true};
    const cell = grid.appendChild(element("div"));
    return [[cell, {title: `${y.label} by ${name}`, x: {label: name, ticks, ends}, y, series}]];
  });
  if (!plots.length) return show(holder, element("p", {}, "No parameter varied."));
  show(holder, legend(plots[0][1].series), grid);
  for (const [cell, plot] of plots) cell.append(chart(plot, cell.clientWidth, 180));
}

// Tables

// Each word must hold: "failed", a status, "vec=4", "time<2" and the like, or any text in the row.
function rowFilter(text, columns, cell, noteOf) {
  const statuses = columns[1]?.name === "status" ? ["ok", "slow", ...columns[1].levels] : [];
  const tests = text.toLowerCase().replace(/\s*(!=|[<>]=?|=)\s*/g, "$1").split(/\s+/).filter(Boolean).map((word) => {
    if (statuses.length && /^(status!?=)?failed$/.test(word)) return (row) => !noteOf(row) === word.includes("!");
    if (statuses.includes(word)) return (row) => cell(row, 1) === word;
    const [, name, sign, wanted] = word.match(/^(.+?)(!=|[<>]=?|=)(.*)$/) ?? [];
    const names = columns.map((column) => column.name.toLowerCase());
    const at = names.includes(name) ? names.indexOf(name) : names.findIndex((own) => own.split(/[ ,]/)[0] === name);
    if (at < 0) return (row) => [noteOf(row), ...columns.map((_, column) => cell(row, column))].join(" ").toLowerCase().includes(word);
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
  const {columns, rows, marked, order, notes} = dataOf(holder);
  const noteOf = (row) => notes[row[columns.length]] ?? "";
  const cell = (row, at) => String(columns[at].levels[row[at]] ?? row[at] ?? "");
  let sorted = order, direction = 1, most = ROWS_AT_FIRST;
  const last = columns.findLastIndex(({name}) => !name.includes(" ")), example = `${columns[last].name}=${cell(rows[0], last)}`;
  const input = element("input", {type: "search", "aria-label": "Filter", placeholder: `Filter, as in ${notes.length ? "failed or " : ""}${example}`});
  const body = element("tbody"), count = element("p", {class: "aside", "aria-live": "polite"});
  const more = element("button", {type: "button", class: "more"}, "Show more");
  const heads = columns.map((column) => element("th", {}, element("button", {type: "button"}, column.name)));

  function update() {
    // Rows without a value come last in both directions.
    const kept = rows.filter(rowFilter(input.value, columns, cell, noteOf)).sort(
      (a, b) => (a[sorted] === null) - (b[sorted] === null) || direction * (a[sorted] - b[sorted]),
    );
    show(body, ...kept.slice(0, most).flatMap((row) => {
      const cells = columns.map((_, at) => element(at ? "td" : "th", {}, cell(row, at)));
      const own = element("tr", row === rows[marked] ? {class: "marked"} : {}, ...cells);
      if (!noteOf(row)) return [own];
      const note = element("td", {colspan: columns.length}, element("div", {}, noteOf(row)));
      return [own, element("tr", {class: "note"}, note)];
    }));
    heads.forEach((head, at) => head.setAttribute("aria-sort", at !== sorted ? "none" : direction > 0 ? "ascending" : "descending"));
    const winner = kept.includes(rows[marked]) ? " The winner's row is highlighted." : "";
    count.textContent = `Showing ${Math.min(most, kept.length)} of ${kept.length} rows.${winner}`;
    more.hidden = kept.length <= most;
    cue(scroll);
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
  const scroll = element("div", {class: "scroll", tabindex: 0}, table);
  show(holder, input, scroll, count, more);
  update();
}

// Names the columns that a table hides beyond the right edge, since a phone shows no scroll bar.
function cue(scroll) {
  scroll.cue ??= scroll.insertAdjacentElement("beforebegin", element("p", {class: "cue"}));
  // Measure as if unscrolled, so that the text stays the same and the table does not jump.
  const edge = scroll.getBoundingClientRect().right - scroll.scrollLeft + 4;
  const hidden = [...scroll.querySelector("tr").cells].filter((head) => head.getBoundingClientRect().right > edge);
  const names = hidden.map((head) => head.textContent.replace(/\s+/g, " ").trim().replace(/^on /, ""));
  scroll.cue.textContent = `Scroll sideways for ${names.join("; ")} →`;
  scroll.cue.hidden = !hidden.length;
}

// The page

const DRAW = {plot: drawPlot, columns: drawColumns, table: drawTable};

function drawShown(within) {
  for (const holder of within.querySelectorAll("[data-draw]")) {
    if (holder.closest("details:not([open])") || holder.width === holder.clientWidth) continue;
    holder.width = holder.clientWidth;
    DRAW[holder.dataset.draw](holder);
  }
  for (const scroll of within.querySelectorAll(".scroll")) {
    if (!scroll.closest("details:not([open])")) cue(scroll);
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

// A browser may deny a page from disk any storage. The theme then lasts until a reload.
function storedTheme(theme) {
  try {
    if (theme) localStorage.setItem("cltune-theme", theme);
    return localStorage.getItem("cltune-theme") ?? "";
  } catch {
    return theme ?? "";
  }
}

// This runs before the page is painted, so that the other theme does not flash.
const style = document.documentElement.style;
style.colorScheme = storedTheme();

addEventListener("DOMContentLoaded", () => {
  const button = document.getElementById("theme");
  button.hidden = false;
  button.addEventListener("click", () => {
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = storedTheme(isDark ? "light" : "dark");
  });
  document.addEventListener("toggle", (event) => drawShown(event.target), true);
  addEventListener("resize", () => drawShown(document));
  addEventListener("hashchange", unfoldTarget);
  unfoldTarget();
});
