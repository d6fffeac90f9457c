// What the reader has chosen. The address holds all of it, for links, reloads and Back.

const FILTERS = [
  ...["search", "outcomes", "backend", "place", "device", "dtype", "mode"],
  ...["standing", "support"],
];
const state = {};
let wasTyping = false;

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const name of ["view", ...FILTERS, "order", "cell", "case"]) {
    state[name] = address.get(name) ?? "";
  }
  wasTyping = false;
  fill(byId("ignored"));
}

// One stretch of typing makes one entry in the history.
function remember(changes, isTyping = false) {
  const pairs = Object.entries(Object.assign(state, changes)).filter(([, value]) => value);
  const address = `#${new URLSearchParams(pairs)}`;
  if (address === location.hash) return;
  history[isTyping && wasTyping ? "replaceState" : "pushState"](null, "", address);
  wasTyping = isTyping;
  fill(byId("ignored"));
}

// The address may have been made for another night's report.
function ignoreUnless(isValid, name) {
  if (isValid || !state[name]) return;
  const text = `Ignored in the address, since there is none here: ${name} \u201c${state[name]}\u201d.`;
  byId("ignored").append(make("p", { class: "notice" }, text));
  state[name] = "";
}
