// The maps of a rail. The colour of a square follows its state. Where there are too many endpoints to see, a square is a
// block of directions, and shows the worst of them, so that no fault is too small to appear.

const SIZE = 560, MOST_SQUARES = 128, ZOOM = 8, FEWEST_SHOWN = 12, LINE = 13, MOST_RINGS = 64;
// A direction that has passed gets the first shade whose share of the median it reaches.
const SHADES = [[0.9, "best"], [0.75, "fair"], [0, "low"]];

const tip = document.getElementById("tip");
function showTip(text, x, y) {
  Object.assign(tip, { textContent: text, hidden: false });
  const gap = 14, { width, height } = tip.getBoundingClientRect();
  tip.style.left = `${Math.max(x + gap + width < innerWidth ? x + gap : x - gap - width, 0)}px`;
  tip.style.top = `${Math.max(y + gap + height < innerHeight ? y + gap : y - gap - height, 0)}px`;
}

// shortNames drops the domain that all names share, and then the middle of a name that is still too long.
function shortNames(endpoints) {
  const most = 26, domainOf = (host) => host.match(/^[^.]*[a-z][^.]*(\..*)$/i)?.[1] ?? "", domain = domainOf(endpoints[0].host);
  const isShared = endpoints.every(({ host }) => domainOf(host) === domain);
  return endpoints.map(({ name }) => (isShared ? name.replace(domain, "") : name))
    .map((name) => (name.length > most ? `${name.slice(0, 7)}…${name.slice(8 - most)}` : name));
}

// A PairView has a row for each sender and a column for each receiver. zoom is a first row, a first column and a count.
class PairView {
  constructor(rail, zoom = []) {
    const total = rail.endpoints.length, count = Math.min(Math.max(Math.round(zoom[2]) || total, FEWEST_SHOWN), total);
    const [row, column] = [0, 1].map((i) => Math.max(0, Math.min(Math.round(zoom[i]) || 0, total - count)));
    const step = Math.ceil(count / MOST_SQUARES), names = shortNames(rail.endpoints), squares = Math.ceil(count / step);
    const margin = Math.ceil(8.2 * names.reduce((most, name) => Math.max(most, name.length), 0)) + 10;
    Object.assign(this, { rail, row, column, count, step, names, margin, columns: squares, rows: squares, isZoomed: count < total });
  }

  get reading() {
    const name = (index) => this.rail.endpoints[index].name, span = (first) => `${name(first)} to ${name(first + this.count - 1)}`;
    return "Each row sends to each column." +
      (this.step > 1 ? ` A square is ${this.step} by ${this.step} endpoints, and shows their worst direction.` : "") +
      (this.isZoomed ? ` This is a part of the rail: the rows are ${span(this.row)}, and the columns are ${span(this.column)}.` : "");
  }

  get controls() { return this.count > FEWEST_SHOWN ? "Click a square, or choose it with the arrow keys and press Enter, to look closer." : ""; }

  items(figure) {
    const { rail, row, column, count, step, columns } = this, items = [], ranks = [];
    for (let at = 0; at < rail.words.length; at += WORDS) {
      const y = rail.words[at + FROM] - row, x = rail.words[at + TO] - column;
      if (y < 0 || x < 0 || y >= count || x >= count) continue;
      const square = Math.floor(y / step) * columns + Math.floor(x / step), item = rail.direction(at), rank = rail.rank(item, figure);
      if (!(ranks[square] <= rank)) [items[square], ranks[square]] = [item, rank];
    }
    return items;
  }

  describe(item) { return item ? `${item.from.name} → ${item.to.name}: ${inWords(item)}` : "No pair was tested here."; }

  open(item, x, y) {
    if (this.count <= FEWEST_SHOWN) return item && go({ q: `${item.from.name} ${item.to.name}` });
    const count = Math.max(Math.ceil(this.count / ZOOM), FEWEST_SHOWN);
    const [row, column] = item ? [item.from.index, item.to.index] : [this.row + y * this.step, this.column + x * this.step];
    go({ [this.rail.section.id]: [row - (count >> 1), column - (count >> 1), count].join(), q: null });
  }

  // labels has room for the endpoints at fault first, and for as many of the others as fit.
  labels(side) {
    const { endpoints } = this.rail, every = Math.ceil(LINE / side) * this.step;
    return [this.row, this.column].flatMap((first, axis) => {
      const shown = endpoints.slice(first, first + this.count), taken = [];
      return [...shown.filter(({ state }) => state === "failed"), ...shown.filter((_, i) => i % every === 0)].flatMap((endpoint) => {
        const place = this.margin + (Math.floor((endpoint.index - first) / this.step) + 0.5) * side;
        if (taken.some((other) => Math.abs(other - place) < LINE - 0.5)) return [];
        taken.push(place);
        const at = axis ? { transform: `translate(${place} ${this.margin - 5}) rotate(-90)` } : { x: this.margin - 5, y: place, "text-anchor": "end" };
        return make("svg:a", { href: linkTo(endpoint.name), tabindex: -1, class: endpoint.state === "failed" ? "at-fault" : "" },
          make("svg:title", {}, endpoint.name), make("svg:text", at, this.names[endpoint.index]));
      });
    });
  }
}

// A HostView has a square for each endpoint. It is for a quick run of many hosts, whose matrix would be nearly empty.
class HostView {
  constructor(rail) {
    const columns = Math.ceil(Math.sqrt(rail.endpoints.length) / 8) * 8, ends = rail.endpoints.map((endpoint) => ({ ...endpoint }));
    // A bad direction shows at both of its ends, unless a finding has put it down to one of them.
    for (const { from, to, state } of rail.directionsWhere(() => true)) {
      if (from.state === "failed" || to.state === "failed" || state === "skipped") continue;
      for (const end of [ends[from.index], ends[to.index]]) {
        if (STATES.indexOf(state) < STATES.indexOf(end.state)) Object.assign(end, { state, error: "in one of its directions" });
      }
    }
    const hasLeaves = ends.some(({ leaf }) => leaf), firstOf = new Map(ends.toReversed().map(({ leaf, index }) => [leaf, index]));
    ends.sort((a, b) => firstOf.get(a.leaf) - firstOf.get(b.leaf));
    Object.assign(this, { rail, ends, columns, rows: Math.ceil(ends.length / columns), margin: 0, controls: "Click a square, or press Enter, to see that host." });
    this.reading = `Each square is one endpoint, with the median of its pairs. They read from left to right${hasLeaves ? ", leaf by leaf" : ""},` +
      ` from ${ends[0].name} to ${ends.at(-1).name}.`;
  }

  items() { return this.ends; }

  describe(end) { return end ? `${end.name}${end.leaf ? ` at ${end.leaf}` : ""}: ${inWords(end)}` : "There is no endpoint here."; }

  open(end) { return end && go({ q: end.name }); }

  labels() { return []; }
}

class HeatMap {
  constructor(rail, figure) {
    Object.assign(this, { rail, figure: figure.dataset.figure, svg: figure.querySelector("svg") });
    this.svg.onmousemove = (event) => this.point(event);
    this.svg.onclick = (event) => this.point(event) && this.open();
    this.svg.onmouseleave = this.svg.onblur = () => { tip.hidden = true; };
    this.svg.onkeydown = (event) => this.press(event);
    this.drawLegend(figure.querySelector(".legend"));
  }

  drawLegend(legend) {
    const median = this.rail[this.figure], isRate = this.figure === "gbps", limit = (share) => round(isRate ? median * share : median / share);
    const shades = SHADES.map(([share, shade], i) =>
      [shade, `passed, ${share ? `${isRate ? "≥" : "≤"} ${limit(share)}` : `${isRate ? "<" : ">"} ${limit(SHADES[i - 1][0])}`}`]);
    for (const [colour, text] of [...(median ? shades : []), ...STATES.slice(0, -1).reverse().map((state) => [state, STATE_WORDS[state] ?? state])]) {
      legend.append(make("span", {}, make("i", { style: `background: var(--${colour})` }), text), " ");
    }
  }

  draw(view) {
    const { margin, columns, rows } = view, side = (SIZE - margin) / columns, drawn = side - (side > 6 ? 1 : 0), paths = {}, marks = [], rings = [];
    Object.assign(this, { view, side, items: view.items(this.figure) });
    this.items.forEach((item, square) => {
      const x = margin + square % columns * side, y = margin + Math.floor(square / columns) * side, [cx, cy] = [x + drawn / 2, y + drawn / 2];
      const colour = item.state === "passed" ? SHADES.find(([least]) => this.rail.share(item, this.figure) >= least)[1] : item.state;
      paths[colour] = `${paths[colour] ?? ""}M${x} ${y}h${drawn}v${drawn}h${-drawn}z`;
      const sign = { failed: "✕", slow: "!", unconfirmed: "?", skipped: "–" }[item.state] ?? "";
      const text = side >= 30 && item.state !== "failed" && item[this.figure] ? sign + round(item[this.figure]) : sign;
      if (side >= LINE && text) marks.push(make("svg:text", { x: cx, y: cy, class: `value ${item.state}` }, text));
      if (side < LINE && (item.state === "failed" || item.state === "slow")) rings.push({ cx, cy, r: side + 4, class: "ring" });
    });
    this.cursor = make("svg:rect", { class: "cursor", width: side, height: side });
    this.svg.setAttribute("viewBox", `0 0 ${SIZE} ${margin + rows * side}`);
    this.svg.replaceChildren(
      ...Object.entries(paths).map(([colour, d]) => make("svg:path", { d, class: colour, style: `fill: var(--${colour})`, "shape-rendering": "crispEdges" })),
      ...marks, ...(rings.length <= MOST_RINGS ? rings : []).map((ring) => make("svg:circle", ring)), ...view.labels(side), this.cursor);
    // The cursor starts at the worst square, so that Enter alone leads to the fault.
    const rankAt = (square) => this.rail.rank(this.items[square], this.figure);
    const worst = this.items.reduce((best, _, square) => (best < 0 || rankAt(square) < rankAt(best) ? square : best), -1);
    this.moveTo(Math.max(worst, 0) % columns, Math.floor(Math.max(worst, 0) / columns));
  }

  // moveTo returns false if there is no such square.
  moveTo(x, y) {
    const { margin, columns, rows } = this.view;
    if (x < 0 || y < 0 || x >= columns || y >= rows) return false;
    Object.assign(this, { x, y, item: this.items[y * columns + x] });
    this.cursor.setAttribute("x", margin + x * this.side);
    this.cursor.setAttribute("y", margin + y * this.side);
    return true;
  }

  point({ clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(this.svg.getScreenCTM().inverse());
    tip.hidden = !this.moveTo(...[x, y].map((at) => Math.floor((at - this.view.margin) / this.side)));
    if (!tip.hidden) showTip(this.view.describe(this.item), clientX, clientY);
    return !tip.hidden;
  }

  open() {
    tip.hidden = true;
    this.view.open(this.item, this.x, this.y);
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const [right, down] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
    if (right !== undefined) {
      this.moveTo(this.x + right, this.y + down);
      const box = this.cursor.getBoundingClientRect();
      showTip(this.view.describe(this.item), box.right, box.bottom);
    } else if (event.key === "Enter" || event.key === "+") this.open();
    else if (event.key === "Escape" || event.key === "-") go({ [this.rail.section.id]: null });
    else return;
    event.preventDefault();
  }
}

// drawRail draws nothing if the rail already has that zoom.
function drawRail(rail, zoom) {
  if (rail.maps && rail.zoom === zoom) return;
  rail.zoom = zoom;
  rail.maps ??= [...rail.section.querySelectorAll(".maps figure")].map((figure) => new HeatMap(rail, figure));
  const count = rail.endpoints.length, isSparse = count > MOST_SQUARES && rail.words.length / WORDS < count * count / 8;
  const view = isSparse ? new HostView(rail) : new PairView(rail, zoom?.split(",").map(Number));
  rail.maps.forEach((map) => map.draw(view));
  rail.section.querySelector(".reading").textContent = view.reading;
  rail.section.querySelector(".controls").textContent = view.controls;
  Object.assign(rail.section.querySelector(".hint button"), { hidden: !view.isZoomed, onclick: () => go({ [rail.section.id]: null }) });
}
