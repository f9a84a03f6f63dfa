"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const MARKS = { pause: "‖", restart: "↺", recovery: "●", exploit: "◆", extended: "»", failure: "✕" };
const SVG_TAGS = new Set(["svg", "g", "path", "line", "text", "title"]);
const view = el("main");
let shownExperiment;

// Make an element. A child that is a string always becomes text: nothing here parses markup.
// A child or an attribute that is false is left out, so `condition && el(...)` is an optional child.
function el(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child || child === 0) node.append(child);
  return node;
}

function formatNumber(value) {
  return value === null ? "–" : String(Number(value.toPrecision(5)));
}

// The lowest and the highest value.
function extent(values) {
  return values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
}

// About five round values between low and high, at least `smallest` apart.
function ticks(low, high, smallest = 0) {
  const rough = Math.max((high - low) / 5, smallest), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: 7 }, (_, index) => (first + index) * step).filter((tick) => tick <= high);
}

const trialButton = (id) => el("button", { "data-trial": id, title: id }, id);
const row = (cell, values, kind = false) => el("tr", { class: kind }, values.map((value) => el(cell, {}, value)));
const shorten = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
const note = (text) => el("p", { class: "soft" }, text);
const section = (id, title, ...children) => el("section", { id }, el("h2", {}, title), children);

function findings() {
  const causes = report.causes.map((cause) => el(
    "details", { open: cause.severity !== "info" || cause.code === "trial-recovered" || report.causes.length < 3 },
    el("summary", {}, el("b", { class: cause.severity }, `${cause.severity} · ${cause.code} `),
      cause.title, el("span", { class: "soft" }, ` (${cause.findings.length})`)),
    el("ul", { class: "scroll" }, cause.findings.map(([id, path, message]) =>
      el("li", { title: path }, id ? trialButton(id) : path !== "." && path, " ", message))),
    cause.fix !== "Nothing." && el("p", { class: "fix" }, el("b", {}, "What to do: "), cause.fix),
  ));
  return section("findings", "Findings", causes.length ? causes : note("Nothing was found."));
}

function curves({ trials, metric, rungs }) {
  const points = trials.flatMap((trial) => trial.curve.flat());
  if (!points.length) return section("curves", "Learning curves", note("No trial reported a finite number."));
  // One diverged trial must not flatten all the others, so far outliers run off the chart.
  const scores = Float64Array.from(points, (point) => Math.max(-1e300, Math.min(1e300, point[1]))).sort();
  const quantile = (share) => scores[Math.round(share * (scores.length - 1))];
  const outlierDistance = 10 * (quantile(0.9) - quantile(0.1)) || Infinity;
  const best = trials[0].rank ? trials[0].curve.flat().map((point) => point[1]) : [];
  const isTypical = (v) => v >= quantile(0.1) - outlierDistance && v <= quantile(0.9) + outlierDistance;
  let [low, high] = extent([...scores.filter(isTypical), ...best]);
  const outliers = scores.filter((v) => v < low || v > high).length;
  const margin = (high - low) * 0.04 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low - margin, high + margin];
  const last = Math.max(2, extent(points.map((point) => point[0]))[1]);
  const x = (iteration) => (56 + (iteration / last) * 490).toFixed(1);
  const y = (score) => Math.max(-1e4, Math.min(1e4, 290 - ((score - low) / (high - low)) * 270)).toFixed(1);
  const dot = ([i, score]) => `M${x(i) - 1.2},${y(score)}a1.2,1.2 0 1 0 2.4,0a1.2,1.2 0 1 0 -2.4,0`;
  const stroke = (run) => `M${run.map(([i, score]) => `${x(i)},${y(score)}`).join("L")}${dot(run.at(-1))}`;
  const kind = (trial) => (trial.rank === 1 ? "best" : trial.distrusted ? "distrusted" : "");
  const drawn = ["", "distrusted", "best"].flatMap((layer) => trials.filter((t) => t.curve.length && kind(t) === layer));
  const chart = el(
    "svg", { viewBox: "0 0 560 326", role: "img", "aria-label": `${metric} by iteration`,
      style: `--faint: ${Math.max(0.1, Math.min(0.8, 4 / Math.sqrt(drawn.length)))}` },
    ticks(low, high).map((tick) => [
      el("line", { class: "grid", x1: 56, x2: 546, y1: y(tick), y2: y(tick) }),
      el("text", { x: 50, y: y(tick), dy: 4, "text-anchor": "end" }, formatNumber(tick))]),
    ticks(0, last, 1).map((tick) => el("text", { x: x(tick), y: 306, "text-anchor": "middle" }, formatNumber(tick))),
    el("text", { x: 301, y: 322, "text-anchor": "middle" }, "training_iteration"),
    rungs.filter((rung) => rung <= last).map((rung) => [
      el("line", { class: "rung", x1: x(rung), x2: x(rung), y1: 18, y2: 290 }),
      rungs.length < 12 && el("text", { x: x(rung), y: 12, "text-anchor": "middle" }, rung)]),
    el("svg", { x: 0, y: 18, width: 560, height: 274, viewBox: "0 18 560 274" }, drawn.map((trial) =>
      el("path", { class: `curve ${kind(trial)}`, "data-trial": trial.id, d: trial.curve.map(stroke).join("") },
        el("title", {}, `${trial.id}: ${formatNumber(trial.score)}`)))),
  );
  return section("curves", `Learning curves: ${metric}`, el(
    "div", { class: "legend" }, trials[0].rank && el("span", { class: "good" }, "━ best trusted"),
    el("span", { class: "error" }, "━ distrusted"), rungs.length > 0 && el("span", { class: "soft" }, "┆ rung"),
    outliers > 0 && el("span", { class: "soft" }, `${outliers} outliers are outside the chart`)), chart);
}

function timeline({ trials }) {
  const times = (trial) => [...trial.runs.flat(), ...trial.events.map((event) => event[0])];
  const lanes = trials.map((trial) => ({ trial, start: extent(times(trial))[0] })).filter((l) => l.start < Infinity);
  if (!lanes.length) return section("timeline", "Timeline", note("The logs hold no times."));
  const hasIncident = ({ trial }) => trial.events.some((event) => event[1] !== "pause");
  lanes.sort((a, b) => hasIncident(b) - hasIncident(a) || a.start - b.start);
  const [start, end] = extent(trials.flatMap(times)), length = end - start || 1;
  const left = (time) => `left: ${((time - start) / length) * 100}%;`;
  const [unit, seconds] = length > 10800 ? ["h", 3600] : length > 300 ? ["min", 60] : ["s", 1];
  const lane = (label, ...marks) => el("div", { class: "lane" }, label, el("div", { class: "track" }, marks));
  return section(
    "timeline", "Timeline",
    el("div", { class: "legend" }, Object.entries(MARKS).map(([kind, mark]) =>
      el("span", { class: kind }, `${mark} ${kind}`)), el("span", { class: "soft" }, "trials with incidents first")),
    lane(el("span"), ticks(0, length / seconds).map((tick) =>
      el("span", { class: "mark soft", style: left(start + tick * seconds) }, `${formatNumber(tick)} ${unit}`))),
    el("div", { class: "scroll" }, lanes.map(({ trial }) => lane(
      trialButton(trial.id),
      trial.runs.map(([from, to]) =>
        el("span", { class: "run", style: `${left(from)} width: ${((to - from) / length) * 100}%` })),
      trial.events.map(([time, kind, text]) =>
        el("span", { class: `mark ${kind}`, style: left(time), title: text }, MARKS[kind]))))),
  );
}

function brackets({ brackets, unit, metric, trials }) {
  if (!brackets.length) return section("brackets", "Brackets", note("Only SafeBOHB and SafeHyperBand record theirs."));
  const winning = Math.max(0, brackets.findIndex(({ rungs }) => rungs[0].entries.some((entry) => entry.id === trials[0].id)));
  const rung = ({ time, promotions, entries }) => el(
    "div", {}, el("h3", {}, `At ${time}`,
      el("span", { class: "soft" }, promotions ? ` · the best ${promotions} of ${entries.length} are promoted` : " · the last rung")),
    el("div", { class: "scroll" }, el("table", {}, row("th", ["trial", metric, "decision"]), entries.map((entry) =>
      row("td", [trialButton(entry.id), formatNumber(entry.score), entry.decision], entry.promoted && "promoted")))));
  const bracket = ({ progress, leader, score, rungs }, index) => el(
    "details", { open: index === winning },
    el("summary", {}, el("b", {}, `Bracket ${index + 1}: `), progress.replaceAll("->", "→"),
      leader && el("span", { class: "soft" }, ` · led by ${leader} with ${formatNumber(score)}`)),
    el("div", { class: "rungs" }, rungs.map(rung)));
  return section("brackets", `Brackets, by ${unit}`, note("At each rung: trials that have reported / trials expected."),
    el("div", { class: "scroll" }, brackets.map(bracket)));
}

function trialTable({ trials, metric }) {
  const rows = trials.map((trial) => row("td", [
    trial.distrusted ? "distrust" : trial.rank ?? "–", trialButton(trial.id), trial.status, trial.iteration ?? "–",
    formatNumber(trial.score), trial.checkpoint ?? "–", shorten(trial.config, 160),
  ], trial.distrusted && "error"));
  const filter = el("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the trials" });
  filter.addEventListener("input", () => {
    for (const each of rows) each.hidden = !each.textContent.toLowerCase().includes(filter.value.toLowerCase());
  });
  const headings = ["rank", "trial", "status", "iteration", metric ?? "score", "checkpoint", "config"];
  return section("trials", "Trials", filter, el("div", { class: "scroll" }, el("table", {}, row("th", headings), rows)));
}

// Highlight a trial in every panel and show its details. An empty id clears the choice.
function choose(id) {
  document.getElementById("chosen")?.remove();
  for (const node of document.querySelectorAll("[data-trial]")) {
    node.classList.toggle("chosen", node.dataset.trial === id && id !== "");
  }
  const curve = view.querySelector(".curve.chosen");
  curve?.parentNode.append(curve); // on top of the others
  const trial = [shownExperiment, ...report.experiments].flatMap((each) => each.trials).find((each) => each.id === id);
  if (!trial) return;
  view.append(el(
    "section", { id: "chosen" }, el("button", { "data-trial": "" }, "close"),
    el("h2", {}, `${trial.id} · ${trial.status}`), note(trial.path), el("p", {}, trial.config),
    trial.events.map(([, kind, text]) => el("p", { class: kind }, `${MARKS[kind]} ${text}`)),
    trial.error && el("pre", {}, trial.error)));
}

function show(experiment) {
  shownExperiment = experiment;
  view.replaceChildren(
    el("p", {}, `${experiment.summary}. ${experiment.best}`), findings(),
    el("div", { class: "pair" }, curves(experiment), timeline(experiment)), brackets(experiment), trialTable(experiment));
}

const picker = el("select", { "aria-label": "Experiment" }, report.experiments.map(({ path }) => el("option", {}, path)));
picker.addEventListener("change", () => show(report.experiments[picker.selectedIndex]));
view.addEventListener("click", ({ target }) => {
  if (target.dataset.trial !== undefined) choose(target.dataset.trial);
});
document.title = `Audit of ${report.name}`;
document.body.append(el(
  "header", {}, el("h1", {}, document.title), el("b", { class: report.failed ? "error" : "good" }, report.totals),
  report.experiments.length > 1 && picker), view);
show(report.experiments[0]);
