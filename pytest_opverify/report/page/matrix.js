// Operator by place and card by dtype. A cell shows the worst of its cases.

const CELLS_PER_PAGE = 4000;
const MOST_ROWS = 200;
const UNAVAILABLE = ["absent", "not installed"];

const MATRIX = {
  choices: [...Object.keys(FIELDS), "order"],
  draw: drawMatrix,
  casesOf: (cell, cases) =>
    cases.filter((one) => [one.operator, titleOf(one.operator, one.where, one.dtype)].includes(cell)),
};

const rowsPerPage = (columns) => Math.max(10, Math.min(MOST_ROWS, Math.floor(CELLS_PER_PAGE / columns)));
const isInRow = (name) => state.cell === name || state.cell.startsWith(`${name} on `);

// `cases` come worst first, and so do the rows and each cell's cases.
function drawMatrix(cases) {
  const places = [...grouped(cases, (one) => one.where)].sort(([a], [b]) => compare(a, b));
  const lacking = places.filter(([, own]) => own.every((c) => UNAVAILABLE.includes(c.outcome)));
  // What this machine lacks would fill most of the table, so it gets one line below it.
  const shown = lacking.length < places.length ? places.filter((p) => !lacking.includes(p)) : places;
  const groups = shown.map(([where, own]) => ({
    where,
    heading: drawPlace(hostOf(own[0]), cardOf(own[0])),
    dtypes: distinct(own.map((one) => one.dtype)).sort(byDtype),
  }));
  const names = new Set(groups.map((group) => group.where));
  const rows = [...grouped(cases.filter((one) => names.has(one.where)), (one) => one.operator)];
  const rank = ([, own]) => (state.order ? 0 : RANKS.get(own[0].outcome));
  rows.sort((a, b) => rank(a) - rank(b) || compare(a[0], b[0]));

  const size = rowsPerPage(groups.reduce((sum, group) => sum + group.dtypes.length, 0));
  const draw = (page) =>
    make(
      "table",
      { class: "matrix" },
      drawHeadings(groups),
      make("tbody", {}, page.map(([operator, own]) => drawRow(operator, own, groups))),
    );
  const isChosen = ([operator]) => isInRow(operator);
  return [
    paged(rows, { size, noun: "operator", draw, isChosen, empty: drawNoCase() }),
    shown !== places && drawLacking(lacking),
    rows.length > 0 && drawMatrixLegend(),
  ];
}

function drawHeadings(groups) {
  const place = ({ heading, dtypes }) =>
    make("th", { scope: "colgroup", colspan: dtypes.length, class: "first" }, heading);
  return make(
    "thead",
    {},
    make("tr", {}, make("th", { rowspan: 2, class: "name" }, "operator"), groups.map(place)),
    make("tr", {}, groups.map((group) => group.dtypes.map(drawDtype))),
  );
}

const drawPlace = (host, card) =>
  make("div", { class: "place" }, host, card && make("span", { class: "model" }, card));

const drawDtype = (dtype, index) =>
  make("th", { scope: "col", class: index ? "dtype" : "dtype first" },
    make("span", {}, dtype === terms.anyDtype ? "any dtype" : dtype));

function drawRow(operator, cases, groups) {
  const cells = grouped(cases, (one) => titleOf(operator, one.where, one.dtype));
  const cell = (where) => (dtype, index) => {
    const title = titleOf(operator, where, dtype);
    const button = cells.has(title) && drawWorst(title, cells.get(title));
    return make("td", { class: index ? null : "first" }, button);
  };
  return make(
    "tr",
    {},
    make("th", { scope: "row", class: "name" }, drawCell(operator, { title: operator }, operator)),
    groups.map((group) => group.dtypes.map(cell(group.where))),
  );
}

function drawWorst(title, cases) {
  const { outcome, share = 0 } = cases[0];
  const tone = toneOf(outcome);
  const counts = [...grouped(cases, (c) => c.outcome)].map(([o, own]) => `${own.length} ${o}`);
  const classes = tone === "verified" ? `verified step${stepOf(share)}` : tone;
  return drawSign(title, counts.join(", "), classes, TONES[tone] || String(percent(share)));
}

// A cell that has a sign in place of words.
function drawSign(title, meaning, classes, sign) {
  const label = `${title}: ${meaning}`;
  return drawCell(title, { class: classes, title: label, "aria-label": label }, sign);
}

function drawLacking(places) {
  const lines = places.map(
    ([where, own]) => `${where}: ${counted(own.length, "case")} (${own[0].reason ?? own[0].outcome})`,
  );
  return folded(`Not run on ${places.map(([where]) => where).join(", ")}`, "notice", lines);
}

function drawMatrixLegend() {
  const limits = [...SHARE_STEPS.map((step) => `<${percent(step)}`), "more"];
  const steps = limits.map((text, step) => swatch(`verified step${step}`, text));
  const meanings = {
    failed: "failed",
    flaky: "flaky",
    fatal: "crashed, timed out or broken",
    known: "known failure",
    doubtful: "not verified",
    lacking: "not implemented",
    skipped: "skipped",
    missing: "not run",
  };
  return drawLegend([
    [steps, "verified, % of the tolerance used"],
    ...Object.entries(meanings).map(([tone, text]) => [swatch(tone, TONES[tone]), text]),
  ]);
}
