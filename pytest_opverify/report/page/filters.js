// The totals, the search box and the lists, and which cases they let through.

const TYPING_PAUSE_MS = 120;
const FIELDS = { backend: "backend", place: "place", device: "model", dtype: "dtype", mode: "mode" };
const TOTALS = { verified: 0, ...report.totals };

function valuesOf(field) {
  // A card or a dtype that is gone is still among the changes.
  const all = [...report.cases, ...(comparison?.changes ?? [])];
  return distinct(all.map((one) => one[field])).filter(Boolean).sort();
}

const DTYPES = distinct([...terms.dtypes, ...valuesOf("dtype")]);
// For each list, what it says when nothing is chosen, and its other values.
const CHOICES = {
  backend: ["every backend", valuesOf("backend")],
  place: ["every place", valuesOf("place")],
  device: ["every device", valuesOf("model")],
  dtype: ["every dtype", DTYPES.filter((dtype) => dtype && dtype !== terms.anyDtype)],
  mode: ["every mode", valuesOf("mode")],
  order: ["worst first", ["by name"]],
  standing: ["every kernel", ["never verified", "failing", "verified"]],
  support: ["every standing", ["supported", "partial", "wrong", "not implemented", "untried"]],
};
// An outcome or a kind of change is sought as a whole: "not run" would find nearly any message.
const PHRASES = [...terms.worstFirst, ...terms.kinds].filter((term) => term.includes(" "));
const WORD = new RegExp(`(?:${PHRASES.join("|")})(?!\\S)|\\S+`, "g");
let typingTimer;

const isOffered = (name) => currentView().choices.includes(name);
const allows = (name, value) => !state[name] || state[name] === value;
const chosenOutcomes = () => state.outcomes.split(",").filter(Boolean);

function searchFor(text) {
  const words = text.toLowerCase().match(WORD) ?? [];
  return (one, partsOf) =>
    words.every((word) => (one.text ??= partsOf(one).flat(2).join("\n").toLowerCase()).includes(word));
}

// Of cases or of changes. `partsOf` gives the texts in which to search.
function filtered(items, partsOf) {
  const [outcomes, isFound] = [chosenOutcomes(), searchFor(state.search)];
  const names = Object.keys(FIELDS).filter((name) => state[name] && isOffered(name));
  return items.filter(
    (one) =>
      (!outcomes.length || outcomes.includes(one.outcome)) &&
      names.every((name) => state[name] === one[FIELDS[name]]) &&
      isFound(one, partsOf),
  );
}

const filteredCases = () =>
  filtered(report.cases, (one) => [
    ...[one.operator, one.id, one.outcome, one.model],
    ...[one.reason, one.message, one.kernels, one.faults],
  ]);

const drawNone = (...parts) => make("p", { class: "none" }, parts);

// Of a list that has `all` without the filters.
function drawEmpty(all, noun, otherwise) {
  const click = () => {
    go(Object.fromEntries(FILTERS.map((name) => [name, ""])));
    currentTab().focus();
  };
  const clear = make("button", { click }, "Clear the filters");
  return all.length ? drawNone(`The filters hide every ${noun}. `, clear) : drawNone(otherwise);
}

const drawNoCase = () => drawEmpty(report.cases, "case", "This report has no case.");

function drawChip([outcome, count]) {
  const click = () => {
    const chosen = new Set(chosenOutcomes());
    if (!chosen.delete(outcome)) chosen.add(outcome);
    go({ outcomes: [...chosen].join(",") });
  };
  const attributes = { class: `badge ${toneOf(outcome)}`, value: outcome, click };
  return make("button", attributes, `${number(count)} ${outcome}`);
}

function drawChoice([name, [usual, values]]) {
  const change = (event) => go({ [name]: event.target.value });
  const options = ["", ...values].map((value) => make("option", { value }, value || usual));
  return make("select", { id: name, "aria-label": name, change }, options);
}

function drawFilters() {
  const input = (event) => {
    state.search = event.target.value;
    clearTimeout(typingTimer);
    typingTimer = setTimeout(() => go({}, true), TYPING_PAUSE_MS);
  };
  const placeholder = "operator, outcome, device, message";
  return [
    make("input", { id: "search", type: "search", "aria-label": "search", placeholder, input }),
    Object.entries(CHOICES).map(drawChoice),
  ];
}

function ignoreUnknownFilters() {
  ignoreUnless(chosenOutcomes().every((outcome) => Object.hasOwn(TOTALS, outcome)), "outcomes");
  for (const [name, [, values]] of Object.entries(CHOICES)) {
    ignoreUnless(values.includes(state[name]), name);
  }
}

function updateFilters() {
  clearTimeout(typingTimer);
  if (byId("search").value !== state.search) byId("search").value = state.search;
  for (const chip of byId("totals").children) chip.ariaPressed = chosenOutcomes().includes(chip.value);
  for (const [name, [, values]] of Object.entries(CHOICES)) {
    const isNeedless = name in FIELDS && values.length < 2 && !state[name];
    Object.assign(byId(name), { value: state[name], hidden: isNeedless || !isOffered(name) });
  }
}
