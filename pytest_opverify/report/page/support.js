// The support table: operator and dtype by card, with the forward, edge cases and gradient apart.

const UNTRIED = "untried";
const SUPPORT_SIGNS = new Map([
  ["supported", ["verified", "\u2713", terms.meanings.supported]],
  ["partial", ["doubtful", "\u00bd", terms.meanings.partial]],
  ["wrong", ["failed", TONES.failed, terms.meanings.wrong]],
  ["not implemented", ["lacking", TONES.lacking, terms.meanings["not implemented"]]],
  [UNTRIED, ["untried", "\u00b7", "no case has tried it"]],
]);

const SUPPORT = {
  choices: [...Object.keys(FIELDS), "support"],
  draw: drawSupport,
  casesOf: (cell) =>
    report.cases.filter(
      (one) => isOnItsCard(one) && titleOf(one.operator, columnOf(one), one.dtype) === cell,
    ),
};

const isOnItsCard = (one) => one.device !== undefined && !one.redirect;
const columnOf = (one) => (one.column ??= whereOf(one, kindOf(one.place)));
const standingsOf = (cell) => terms.aspects.map((_, index) => cell?.[0][index] || UNTRIED);
const supportSign = (standing) => swatch(...SUPPORT_SIGNS.get(standing));

// The filters choose rows and columns. They never empty a cell, which would then read as untried.
function drawSupport(cases) {
  const { columns: allColumns, rows: allRows } = report.support;
  const own = cases.filter(isOnItsCard);
  const names = new Set(own.map(columnOf));
  const pairs = new Set(own.map((one) => `${one.operator} ${one.dtype}`));
  const isShown = (_, index) => names.has(columnOf(allColumns[index]));
  const columns = allColumns.filter(isShown);
  const hasStanding = (cell) => standingsOf(cell).some((standing) => allows("support", standing));
  const rows = allRows
    .filter(([operator, dtype]) => pairs.has(`${operator} ${dtype}`))
    .map(([operator, dtype, cells]) => ({ operator, dtype, cells: cells.filter(isShown) }))
    .filter((row) => row.cells.some(hasStanding));

  const draw = (page) =>
    make("table", { class: "matrix support" }, drawSupportHeadings(columns),
      make("tbody", {}, page.map((row) => drawSupportRow(row, columns))));
  const size = rowsPerPage(columns.length * (terms.aspects.length + 1));
  const isChosen = (row) => isInRow(row.operator) && state.cell.endsWith(` ${row.dtype}`);
  const empty = drawEmpty(allRows, "row", "No case has tried an operator on a device.");
  return [paged(rows, { size, noun: "row", draw, isChosen, empty }), rows.length > 0 && drawSupportLegend()];
}

function drawSupportHeadings(columns) {
  const card = (column) =>
    make("th", { scope: "col", class: "first" }, drawPlace(hostOf(column), column.model),
      make("div", { class: "aspects" }, [...terms.aspects, "ulp"].map((name) => make("span", {}, name))));
  return make("thead", {}, make("tr", {}, make("th", { class: "name" }, "operator"),
    make("th", { class: "first" }, "dtype"), columns.map(card)));
}

function drawSupportRow({ operator, dtype, cells }, columns) {
  const td = (cell, index) => {
    const standings = standingsOf(cell);
    const ulp = (cell?.[1] ?? null) === null ? "" : roughly(cell[1]);
    const words = terms.aspects.map((aspect, n) => `${aspect} ${standings[n]}`);
    const meaning = [...words, ulp && `${ulp} ulp`].filter(Boolean).join(", ");
    const signs = [standings.map(supportSign), make("span", { class: "ulp" }, ulp)];
    const title = titleOf(operator, columnOf(columns[index]), dtype);
    return make("td", { class: "first" }, drawSign(title, meaning, "aspects", signs));
  };
  return make("tr", {}, drawName(operator), make("td", { class: "where" }, dtype), cells.map(td));
}

const drawName = (name) =>
  make("th", { scope: "row", class: "name" }, make("bdi", { title: name }, name));

function drawSupportLegend() {
  const key = ([standing, [, , meaning]]) => [supportSign(standing), `${standing}: ${meaning}`];
  const ulp = "ulp: the largest error of a verified result, in units in the last place";
  return drawLegend([...[...SUPPORT_SIGNS].map(key), ulp]);
}
