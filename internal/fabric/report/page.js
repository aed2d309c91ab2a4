// The search and the zoom of each rail are kept in the address, so that Back, a reload and a copied link all restore them.

const rails = [...document.querySelectorAll("section.rail")].map((section) => new Rail(section));
const search = new Search(rails), input = document.querySelector("#search input");
const address = () => new URLSearchParams(location.hash.slice(1));

function changed(changes) {
  const fields = address();
  for (const [key, value] of Object.entries(changes)) {
    if (value) fields.set(key, value);
    else fields.delete(key);
  }
  return "#" + fields;
}

// go changes some fields of the address. It leaves the page where it is, unless there is a new search to show.
function go(changes) {
  if (changed(changes) === "#" + address()) return;
  history.pushState(null, "", changed(changes));
  follow();
}

function follow() {
  const query = address().get("q") ?? "", isNew = query !== input.value;
  rails.forEach((rail) => drawRail(rail, address().get(rail.section.id) || null));
  input.value = query;
  search.show(query);
  if (query && isNew) input.scrollIntoView();
}

input.oninput = () => {
  history.replaceState(null, "", changed({ q: input.value }));
  search.show(input.value);
};
input.form.onsubmit = (event) => event.preventDefault();
addEventListener("popstate", follow);
addEventListener("click", ({ target }) => { // A link to the host that is already shown changes no address.
  if (target.closest("a[href^='#q=']")) input.scrollIntoView();
});

// Paper gets the whole of every map and every table, whatever the screen shows.
let closed = [];
addEventListener("beforeprint", () => {
  closed.push(...document.querySelectorAll("details:not([open])"));
  closed.forEach((details) => { details.open = true; });
  rails.forEach((rail) => drawRail(rail, null));
});
addEventListener("afterprint", () => {
  closed.forEach((details) => { details.open = false; });
  closed = [];
  follow();
});

document.querySelectorAll(".names").forEach((element) => search.linkNames(element));
follow();
