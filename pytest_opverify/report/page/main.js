// The filters and tabs, and what they redraw.

const TYPING_PAUSE_MS = 120;
const CASE_FIELDS = ["backend", "place", "dtype", "mode"];

const filter = {
  view: "Matrix",
  words: [],
  outcomes: new Set(),
  ...Object.fromEntries([...CASE_FIELDS, "order", "standing"].map((name) => [name, ""])),
  allowsStanding: (standing) => [standing, ""].includes(filter.standing),
};

function passes(one) {
  if (filter.outcomes.size && !filter.outcomes.has(one.outcome)) return false;
  if (CASE_FIELDS.some((field) => filter[field] && filter[field] !== one[field])) return false;
  if (!filter.words.length) return true;
  one.text ??= [one.operator, one.id, one.reason, one.message].join("\n").toLowerCase();
  return filter.words.every((word) => one.text.includes(word));
}

const VIEWS = new Map([
  ["Matrix", (cases) => drawMatrix(cases, filter.order === "name")],
  ["Coverage", () => drawCoverage(filter)],
]);
if (report.changes) VIEWS.set("Changes", () => drawChanges(report.changes.filter(passes)));

function redraw() {
  const cases = report.cases.filter(passes);
  document.body.dataset.view = filter.view;
  for (const tab of byId("tabs").children) tab.ariaPressed = tab.textContent === filter.view;
  fill(byId("view"), VIEWS.get(filter.view)(cases));
  showCases("Cases, worst first", cases);
}

function drawChip([outcome, count]) {
  const click = () => {
    if (!filter.outcomes.delete(outcome)) filter.outcomes.add(outcome);
    chip.ariaPressed = filter.outcomes.has(outcome);
    redraw();
  };
  const attributes = { class: `badge ${toneOf(outcome)}`, "aria-pressed": false, click };
  const chip = make("button", attributes, `${number(count)} ${outcome}`);
  return chip;
}

function drawChoice(name, usual, options) {
  const change = (event) => {
    filter[name] = event.target.value;
    redraw();
  };
  const all = [["", usual], ...options].map(([value, text]) => make("option", { value }, text));
  return make("select", { id: name, "aria-label": name, change }, all);
}

function drawFilters() {
  let timer;
  const input = (event) => {
    filter.words = event.target.value.toLowerCase().split(/\s+/).filter(Boolean);
    clearTimeout(timer);
    timer = setTimeout(redraw, TYPING_PAUSE_MS);
  };
  const choice = (field) => {
    const values = [...new Set(report.cases.map((one) => one[field]))].filter(Boolean);
    const options = field === "dtype" ? terms.dtypes.filter(Boolean) : values.sort();
    return options.length > 1 && drawChoice(field, `every ${field}`, options.map((v) => [v, v]));
  };
  const standings = [["never", "never verified"], ["failing", "failing"], ["verified", "verified"]];
  const placeholder = "operator, id or message";
  return [
    make("input", { type: "search", "aria-label": "search", placeholder, input }),
    CASE_FIELDS.map(choice),
    drawChoice("order", "worst first", [["name", "by name"]]),
    drawChoice("standing", "every kernel", standings),
  ];
}

function drawTab(view) {
  const click = () => {
    filter.view = view;
    redraw();
  };
  return make("button", { click }, view);
}

report.cases.sort(worstFirst);
fill(byId("totals"), Object.entries({ verified: 0, ...report.totals }).map(drawChip));
fill(byId("runs"), drawRuns());
fill(byId("tabs"), [...VIEWS.keys()].map(drawTab));
fill(byId("filters"), drawFilters());
redraw();
