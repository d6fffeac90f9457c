// The changes since an earlier run. They come worst first.

const CHANGES = {
  choices: Object.keys(FIELDS),
  draw: drawChanges,
  cases: () => distinct(filteredChanges().flatMap(casesOfChange)).sort(worstFirst),
  casesOf: (cell) => changesNamed(cell).flatMap(casesOfChange),
  whyNone: (cell) =>
    `This case is gone. The earlier run had it as ${changesNamed(cell)[0].states[0]}, ` +
    "and this report has no result for it.",
  drawNoCase: () =>
    filteredChanges().length ? drawNone("The cases of these changes are gone.") : drawNoChange(),
};
let casesByKey;

const isRegression = (change) => terms.regressions.includes(change.kind);
const keyOf = (one) => [one.id, one.operator, one.backend, one.place, one.dtype, one.mode].join("\n");
const changesNamed = (cell) => comparison.changes.filter((change) => nameOfChange(change) === cell);
const drawNoChange = () => drawEmpty(comparison.changes, "change", "No case changed since the earlier run.");
const filteredChanges = () =>
  filtered(comparison.changes, (one) =>
    [one.id, one.operator, one.kind, one.before, one.outcome, one.states, one.model]);

function nameOfChange(change) {
  const where = hostOf(change) + (change.model && ` (${change.model})`);
  return `${change.id}: ${titleOf(change.operator, where, change.dtype)}`;
}

function casesOfChange(change) {
  casesByKey ??= grouped(report.cases, keyOf);
  const all = casesByKey.get(keyOf(change)) ?? [];
  const own = all.filter((one) => one.model === change.model);
  // Where the card has become absent, the case has no device.
  return own.length ? own : all.filter((one) => !one.model);
}

function drawChanges() {
  const part = ([isWorst, own]) =>
    make("tbody", { class: isWorst ? "regressions" : null },
      make("tr", {}, make("th", { colspan: 5, scope: "rowgroup" }, isWorst ? "Regressions" : "Other changes")),
      own.map(drawChange));
  const draw = (page) =>
    make("table", { class: "list changes" },
      make("thead", {}, headings("change", "before", "now", "device", "case")),
      [...grouped(page, isRegression)].map(part));
  const isChosen = (change) => state.cell.startsWith(change.id) && state.cell === nameOfChange(change);
  return [
    drawEarlierRun(),
    paged(filteredChanges(), { size: MOST_ROWS, noun: "change", draw, isChosen, empty: drawNoChange() }),
  ];
}

function drawEarlierRun() {
  const { title, gaps, circumstances } = comparison;
  const lines = (texts) => texts.length > 0 && texts.map((text) => make("div", {}, text));
  return make("div", { class: "earlier" }, facts([
    ["compared with", title],
    ["what differs", lines(circumstances) || "no seed, version or device"],
    ["incomplete", lines(gaps.map(asSentence))],
  ]));
}

function drawChange(change) {
  const [was, now] = change.states;
  const cells = [
    change.kind,
    change.before ? badge(change.before, was) : "no case",
    change.outcome ? badge(change.outcome, now) : "no case",
    make("bdi", {}, change.model),
    drawCell(nameOfChange(change), { class: "link", title: nameOfChange(change) }, change.id),
  ];
  return make("tr", {}, cells.map((content) => make("td", {}, content)));
}
