// The data of one rail, as html.go packs it.

// These are the places of the words of one direction.
const FROM = 0, TO = 1, WORD = { latency: 2, gbps: 3 }, OUTCOME = 4, WORDS = 5;
// A block of directions shows the one whose state comes first here.
const STATES = ["failed", "slow", "unconfirmed", "skipped", "passed"];
const STATE_WORDS = { unconfirmed: "slow while others ran", skipped: "not tested" };

const round = (value) => Number(value.toPrecision(3));
const unpack = (word) => (word & 1023) * 10 ** ((word >> 10) - 12);
const linkTo = (query) => "#" + new URLSearchParams({ q: query });

// make returns an element. Text among its children stays text.
function make(name, attributes = {}, ...children) {
  const isDrawn = name.startsWith("svg:");
  const element = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", name.slice(4)) : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

function inWords({ state, gbps, latency, error }) {
  return [STATE_WORDS[state] ?? state, gbps && `${round(gbps)} Gb/s`, latency && `${round(latency)} µs`, error].filter(Boolean).join(", ");
}

class Rail {
  constructor(section) {
    Object.assign(this, JSON.parse(section.querySelector("script").textContent));
    this.section = section;
    const text = atob(this.directions);
    this.words = new Uint16Array(text.length / 2).map((_, i) => text.charCodeAt(2 * i) | text.charCodeAt(2 * i + 1) << 8);
    this.endpoints.forEach((endpoint, index) => Object.assign(endpoint, { index, rail: this }));
  }

  direction(at) {
    const { words, endpoints } = this, { state, error } = this.outcomes[words[at + OUTCOME]];
    const from = endpoints[words[at + FROM]], to = endpoints[words[at + TO]];
    return { from, to, state, error, gbps: unpack(words[at + WORD.gbps]), latency: unpack(words[at + WORD.latency]) };
  }

  // directionsWhere takes a test of the places of a sender and a receiver.
  directionsWhere(matches) {
    const found = [];
    for (let at = 0; at < this.words.length; at += WORDS) {
      if (matches(this.words[at + FROM], this.words[at + TO])) found.push(this.direction(at));
    }
    return found;
  }

  // share is the part of the median that a figure reaches. It is lower the worse the figure is.
  share(item, figure) {
    if (!item[figure]) return 0;
    return figure === "gbps" ? item.gbps / this.gbps : this.latency / item.latency;
  }

  // rank is lower the worse a direction or an endpoint is. The state decides, and then the figure.
  rank(item, figure) { return STATES.indexOf(item.state) + Math.min(this.share(item, figure), 9) / 10; }
}
