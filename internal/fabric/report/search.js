// The search box, and the links from the names of hosts to it.

const MOST_HOSTS = 32, MOST_DIRECTIONS = 16, MOST_IN_RANGE = 65536;

// expand turns node[01-03,07] into its names.
function expand(word) {
  const [, before, ranges, after] = word.match(/^([^[]*)\[([\d,-]+)\]([^[]*)$/) ?? [];
  if (!ranges) return [word];
  return ranges.split(",").flatMap((range) => {
    const [first, last = first] = range.split("-");
    return Array.from({ length: Math.min(last - first + 1, MOST_IN_RANGE) }, (_, i) => before + String(+first + i).padStart(first.length, "0") + after);
  });
}

class Search {
  constructor(rails) {
    this.hosts = new Map(JSON.parse(document.getElementById("hosts").textContent).map((host) => [host.name, { ...host, endpoints: [] }]));
    // named has what each name or address stands for: some hosts, each with some of its endpoints.
    this.named = new Map();
    for (const endpoint of rails.flatMap((rail) => rail.endpoints)) {
      const host = this.hosts.get(endpoint.host) ?? { name: endpoint.host, endpoints: [] };
      host.endpoints.push(endpoint);
      for (const key of [endpoint.name, endpoint.addr, endpoint.leaf]) if (key !== host.name) this.add(key, { host, endpoints: [endpoint] });
    }
    for (const host of this.hosts.values()) {
      const machine = host.name.replace(/^.*@/, ""), short = /[a-z]/i.test(machine) ? machine.split(".")[0] : machine;
      for (const key of new Set([host.name, machine, short])) this.add(key, { host, endpoints: host.endpoints });
    }
  }

  add(key, match) {
    if (key && !this.named.get(key.toLowerCase())?.push(match)) this.named.set(key.toLowerCase(), [match]);
  }

  exact(word) { return expand(word.toLowerCase()).flatMap((name) => this.named.get(name) ?? []); }

  // lookUp falls back on the hosts whose names contain the word.
  lookUp(word) {
    const exact = this.exact(word), contains = ({ name }) => name.toLowerCase().includes(word.toLowerCase());
    return exact.length ? exact : [...this.hosts.values()].filter(contains).map((host) => ({ host, endpoints: host.endpoints }));
  }

  show(query) {
    const words = this.exact(query.trim()).length ? [query.trim()] : query.replaceAll(/→|->/g, " ").match(/(?:\[[^\]]*\]|[^\s,])+/g) ?? [];
    const unknown = words.find((word) => !this.lookUp(word).length), matches = words.flatMap((word) => this.lookUp(word));
    const found = document.getElementById("found");
    if (unknown) return found.replaceChildren(make("p", {}, `No host of this report has the name or the address ${unknown}.`));
    const isPair = matches.length === 2 && matches[0].host !== matches[1].host;
    found.replaceChildren(...(isPair ? this.showPair(...matches) : []),
      ...matches.slice(0, MOST_HOSTS).flatMap((match) => this.showHost(match, matches.length === 1)));
    if (matches.length > MOST_HOSTS) found.append(make("p", {}, `${matches.length - MOST_HOSTS} more hosts match.`));
  }

  showDirection(direction) {
    const link = ({ name }) => make("a", { href: linkTo(name) }, name);
    return make("p", { class: direction.state }, link(direction.from), " → ", link(direction.to), `: ${inWords(direction)}`);
  }

  showPair(a, b) {
    const directions = a.endpoints.flatMap((near) => b.endpoints.filter((far) => far.rail === near.rail).flatMap((far) =>
      near.rail.directionsWhere((from, to) => from === near.index && to === far.index || from === far.index && to === near.index)));
    return [make("h3", {}, `${a.host.name} and ${b.host.name}`),
      ...(directions.length ? directions.map((one) => this.showDirection(one)) : [make("p", {}, "These two were not tested with each other.")])];
  }

  showHost({ host, endpoints }, withDirections) {
    const state = host.state === "skipped" ? "not fully tested" : host.state, articles = document.querySelectorAll("#findings article h3");
    const parts = [make("h3", {}, make("a", { href: linkTo(host.name) }, host.name), `: ${state}`)];
    for (const index of host.findings ?? []) parts.push(make("p", { class: "failed" }, articles[index].textContent));
    for (const end of endpoints) {
      parts.push(make("p", {}, `${end.name} (${end.addr}${end.leaf ? `, at ${end.leaf}` : ""}) in the rail ${end.rail.name}: ${inWords(end)}; ${end.hardware}`));
      if (!withDirections) continue;
      const directions = end.rail.directionsWhere((from, to) => from === end.index || to === end.index);
      directions.sort((a, b) => end.rail.rank(a, "gbps") - end.rail.rank(b, "gbps"));
      parts.push(...directions.slice(0, MOST_DIRECTIONS).map((one) => this.showDirection(one)));
      if (directions.length > MOST_DIRECTIONS) parts.push(make("p", {}, `Its other ${directions.length - MOST_DIRECTIONS} directions are no worse.`));
    }
    return parts;
  }

  // linkNames makes a link of each name of a host, and of each list of them, in the text of an element.
  linkNames(element) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), texts = [];
    while (walker.nextNode()) texts.push(walker.currentNode);
    for (const text of texts) {
      text.replaceWith(...text.data.split(/([\w@./-]*\[[\d,-]+\](?:[\w@./-]*\w)?|[\w@./-]*\w)/).map((word, i) => {
        const isName = i % 2 && expand(word).every((name) => this.hosts.has(name.split("/")[0]));
        return isName ? make("a", { href: linkTo(word) }, word) : word;
      }));
    }
  }
}
