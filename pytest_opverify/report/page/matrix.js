// Operator by place by dtype. A cell shows the worst of its cases.

const CELLS_PER_PAGE = 4000;
const MOST_ROWS = 200;
const UNAVAILABLE = ["absent", "not installed"];

// `cases` come worst first, and so do the rows and each cell's cases.
function drawMatrix(cases, isByName) {
  const places = [...grouped(cases, whereOf)].sort(([a], [b]) => compare(a, b));
  const lacking = places.filter(([, own]) => own.every((c) => UNAVAILABLE.includes(c.outcome)));
  // What this machine lacks would fill most of the table, so it gets one line below it.
  const shown = lacking.length < places.length ? places.filter((p) => !lacking.includes(p)) : places;
  const groups = shown.map(([where, own]) => ({
    where,
    dtypes: [...new Set(own.map((one) => one.dtype))].sort(byDtype),
  }));
  const names = new Set(groups.map((group) => group.where));
  const rows = [...grouped(cases.filter((one) => names.has(whereOf(one))), (c) => c.operator)];
  const rank = ([, own]) => (isByName ? 0 : RANKS.get(own[0].outcome));
  rows.sort((a, b) => rank(a) - rank(b) || compare(a[0], b[0]));

  const columns = groups.reduce((sum, group) => sum + group.dtypes.length, 0);
  const size = Math.max(10, Math.min(MOST_ROWS, Math.floor(CELLS_PER_PAGE / columns)));
  const draw = (page) =>
    make(
      "table",
      { class: "matrix" },
      drawHeadings(groups),
      make("tbody", {}, page.map(([operator, own]) => drawRow(operator, own, groups))),
    );
  return [paged(rows, size, "operator", draw), shown !== places && drawLacking(lacking), legend()];
}

function drawHeadings(groups) {
  const place = ({ where, dtypes }) =>
    make("th", { scope: "colgroup", colspan: dtypes.length, class: "first" }, make("div", {}, where));
  return make(
    "thead",
    {},
    make("tr", {}, make("th", { rowspan: 2, class: "name" }, "operator"), groups.map(place)),
    make("tr", {}, groups.map((group) => group.dtypes.map(drawDtype))),
  );
}

const drawDtype = (dtype, index) =>
  make("th", { scope: "col", class: index ? "dtype" : "dtype first" }, make("span", {}, dtype));

function drawRow(operator, cases, groups) {
  const cells = grouped(cases, (one) => `${whereOf(one)} ${one.dtype}`);
  const name = make("button", { title: operator, click: () => showCases(operator, cases) }, operator);
  const cell = (where) => (dtype, index) => {
    const own = cells.get(`${where} ${dtype}`);
    const button = own && drawCell(`${operator} on ${where} ${dtype}`, own);
    return make("td", { class: index ? null : "first" }, button);
  };
  return make(
    "tr",
    {},
    make("th", { scope: "row", class: "name" }, name),
    groups.map((group) => group.dtypes.map(cell(group.where))),
  );
}

function drawCell(title, cases) {
  const { outcome, share = 0 } = cases[0];
  const tone = toneOf(outcome);
  const counts = [...grouped(cases, (c) => c.outcome)].map(([o, own]) => `${own.length} ${o}`);
  const label = `${title}: ${counts.join(", ")}`;
  const classes = tone === "verified" ? `verified step${stepOf(share)}` : tone;
  const click = () => showCases(title, cases);
  const sign = TONES[tone] || String(percent(share));
  return make("button", { class: classes, title: label, "aria-label": label, click }, sign);
}

function drawLacking(places) {
  const lines = places.map(
    ([where, own]) => `${where}: ${counted(own.length, "case")} (${own[0].reason ?? own[0].outcome})`,
  );
  return folded(`Not run on ${places.map(([where]) => where).join(", ")}`, "notice", lines);
}
