"use strict";
// Draws the heat maps of each rail. Where there are too many endpoints to see, a square is a block of pairs,
// and shows the worst of them, so that no fault is too small to appear.

const SIZE = 560, MOST_SQUARES = 128, ZOOM = 8, FEWEST_SHOWN = 12;
const FAILED = "#b3261e", SKIPPED = "#d5d9df", INK = "#1d2530";
// Each colour is for figures that are at least this share as good as the median.
const SCALE = [[0.9, "#2b6cb0"], [0.75, "#74a9d8"], [0.5, "#cfe0ee"], [0.25, "#f6c177"], [0, "#e07b28"]];
// The words of one direction, as html.go packs them.
const FROM = 0, TO = 1, WORD = { latency: 2, gbps: 3 }, OUTCOME = 4, WORDS = 5;

const round = (value) => Number(value.toPrecision(3));
const unpack = (word) => (word & 1023) * 10 ** ((word >> 10) - 12);

class Rail {
  constructor(section) {
    this.section = section;
    this.data = JSON.parse(section.querySelector("script").textContent);
    const text = atob(this.data.ways);
    this.directions = new Uint16Array(text.length / 2).map((_, i) => text.charCodeAt(2 * i) | text.charCodeAt(2 * i + 1) << 8);
    this.form = section.querySelector("form");
    this.form.oninput = () => this.lookUp();
    this.form.onsubmit = (event) => event.preventDefault();
    this.maps = [...section.querySelectorAll("figure")].map((figure) => new HeatMap(this, figure));
    section.querySelector("button").onclick = () => this.showAll();
    this.showAll();
  }

  showAll() { this.show(0, 0, this.data.names.length); }

  // show draws the directions from count endpoints, beginning at row, to as many beginning at column.
  show(row, column, count) {
    const total = this.data.names.length, step = Math.ceil(count / MOST_SQUARES);
    const fit = (first) => Math.max(0, Math.min(Math.round(first), total - count));
    this.view = { row: fit(row), column: fit(column), count, step, squares: Math.ceil(count / step) };
    this.maps.forEach((map) => map.draw());
    this.section.querySelector("button").hidden = count === total;
    this.section.querySelector(".hint span").textContent = "Each row sends to each column." +
      (step > 1 ? ` A square is ${step} by ${step} endpoints, and shows their worst pair.` : "") +
      (count > FEWEST_SHOWN ? " Click to look closer." : "");
  }

  zoom(row, column) {
    const count = Math.min(Math.max(Math.ceil(this.view.count / ZOOM), FEWEST_SHOWN), this.view.count);
    this.show(row - count / 2, column - count / 2, count);
  }

  outcome(at) { return this.data.outcomes[this.directions[at + OUTCOME]]; }

  figure(at, name) { return unpack(this.directions[at + WORD[name]]); }

  describe(at) {
    const { state, error } = this.outcome(at), names = this.data.names;
    const gbps = this.figure(at, "gbps"), latency = this.figure(at, "latency");
    const parts = [state, gbps && `${round(gbps)} Gb/s`, latency && `${round(latency)} µs`, error];
    return `${names[this.directions[at + FROM]]} → ${names[this.directions[at + TO]]}: ${parts.filter(Boolean).join(", ")}`;
  }

  say(text) { this.form.querySelector("output").textContent = text; }

  lookUp() {
    const [from, to] = [this.form.from, this.form.to].map((input) => this.data.names.indexOf(input.value.trim()));
    if (from < 0 || to < 0) return this.say(`Type two names, such as ${this.data.names[0]}.`);
    for (let at = 0; at < this.directions.length; at += WORDS) {
      if (this.directions[at + FROM] === from && this.directions[at + TO] === to) return this.say(this.describe(at));
    }
    this.say("That pair was not tested.");
  }
}

class HeatMap {
  constructor(rail, figure) {
    this.rail = rail;
    this.name = figure.dataset.figure;
    this.median = rail.data[this.name];
    this.canvas = figure.querySelector("canvas");
    this.canvas.onmousemove = (event) => this.point(event, false);
    this.canvas.onclick = (event) => this.point(event, true);
    this.drawLegend(figure.querySelector(".legend"));
  }

  drawLegend(legend) {
    const isRate = this.name === "gbps";
    const limit = (share) => round(isRate ? this.median * share : this.median / share);
    const steps = SCALE.map(([share, colour], i) =>
      [colour, share ? `${isRate ? "≥" : "≤"} ${limit(share)}` : `${isRate ? "<" : ">"} ${limit(SCALE[i - 1][0])}`]);
    for (const [colour, text] of [...(this.median ? steps : []), [FAILED, "failed"], [SKIPPED, "skipped"]]) {
      const entry = document.createElement("span"), swatch = document.createElement("i");
      swatch.style.background = colour;
      entry.append(swatch, text);
      legend.append(entry, " ");
    }
  }

  // share is lower the worse a direction is: -1 if it failed. One with no figure shows among good ones, and hides no bad one.
  share(at) {
    const figure = this.rail.figure(at, this.name);
    if (this.rail.outcome(at).state === "failed") return -1;
    if (!figure) return 0.75;
    return this.name === "gbps" ? figure / this.median : this.median / figure;
  }

  // findWorst gives each square the place of its worst direction, or -1.
  findWorst() {
    const { directions, view: { row, column, count, step, squares } } = this.rail;
    const shares = new Float64Array(squares * squares);
    this.worst = new Int32Array(squares * squares).fill(-1);
    for (let at = 0; at < directions.length; at += WORDS) {
      const y = directions[at + FROM] - row, x = directions[at + TO] - column;
      if (y < 0 || x < 0 || y >= count || x >= count) continue;
      const square = Math.floor(y / step) * squares + Math.floor(x / step), share = this.share(at);
      if (this.worst[square] < 0 || share < shares[square]) [this.worst[square], shares[square]] = [at, share];
    }
  }

  draw() {
    const { squares } = this.rail.view, pen = this.canvas.getContext("2d"), scale = 2;
    this.canvas.width = this.canvas.height = SIZE * scale;
    pen.scale(scale, scale);
    pen.font = "12px system-ui, sans-serif";
    pen.textBaseline = "middle";
    const longest = this.rail.data.names.reduce((a, b) => (b.length > a.length ? b : a));
    this.margin = Math.min(Math.ceil(pen.measureText(longest).width) + 14, 150);
    this.side = (SIZE - this.margin) / squares;
    this.findWorst();
    const edge = (square) => Math.round((this.margin + square * this.side) * scale) / scale, gap = this.side > 6 ? 1 : 0;
    this.worst.forEach((at, square) => {
      if (at < 0) return;
      const x = square % squares, y = Math.floor(square / squares), share = this.share(at), figure = this.rail.figure(at, this.name);
      const colour = share < 0 ? FAILED : figure ? SCALE.find(([least]) => share >= least)[1] : SKIPPED;
      pen.fillStyle = colour;
      pen.fillRect(edge(x), edge(y), edge(x + 1) - edge(x) - gap, edge(y + 1) - edge(y) - gap);
      if (this.side < 32 || colour === SKIPPED) return;
      pen.fillStyle = colour === FAILED || colour === SCALE[0][1] ? "#fff" : INK;
      pen.textAlign = "center";
      pen.fillText(share < 0 ? "failed" : round(figure), edge(x + 0.5), edge(y + 0.5), this.side - 4);
    });
    this.drawNames(pen, this.rail.view.row);
    pen.transform(0, -1, 1, 0, 0, this.margin); // the names of the columns read upwards
    this.drawNames(pen, this.rail.view.column, true);
  }

  // drawNames has room for those at fault first, and for as many of the others as fit.
  drawNames(pen, first, areColumns) {
    const { data: { names, atFault }, view: { count, step } } = this.rail, height = 13, taken = [];
    const every = Math.ceil(height / this.side) * step;
    const others = Array.from({ length: Math.ceil(count / every) }, (_, i) => first + i * every);
    pen.textAlign = areColumns ? "left" : "right";
    for (const index of [...atFault, ...others]) {
      const place = this.margin + (Math.floor((index - first) / step) + 0.5) * this.side;
      if (index < first || index >= first + count || taken.some((other) => Math.abs(other - place) < height - 0.5)) continue;
      taken.push(place);
      const isAtFault = atFault.includes(index);
      pen.fillStyle = isAtFault ? FAILED : INK;
      pen.font = `${isAtFault ? "bold " : ""}12px system-ui, sans-serif`;
      pen.fillText(names[index], areColumns ? 5 : this.margin - 5, Math.min(place, SIZE - 6), this.margin - 6);
    }
  }

  point(event, isClick) {
    const box = this.canvas.getBoundingClientRect(), { row, column, step, squares } = this.rail.view;
    const [x, y] = [event.clientX - box.left, event.clientY - box.top].map((at) => Math.floor((at * SIZE / box.width - this.margin) / this.side));
    if (x < 0 || y < 0 || x >= squares || y >= squares) return;
    const at = this.worst[y * squares + x];
    this.rail.say(at < 0 ? "No pair was tested here." : this.rail.describe(at));
    if (isClick && at < 0) this.rail.zoom(row + y * step, column + x * step);
    else if (isClick) this.rail.zoom(this.rail.directions[at + FROM], this.rail.directions[at + TO]);
  }
}

document.querySelectorAll("section.rail").forEach((section) => new Rail(section));
