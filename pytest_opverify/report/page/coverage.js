// Which of the kernels that each card declares have been verified.

const KERNEL_SIGNS = new Map([
  ["verified", ["verified", "\u2713", "a case verified it, and none failed"]],
  ["failing", ["failed", TONES.failed, "a case failed, as a known failure or not"]],
  ["never verified", ["missing", TONES.missing, "declared, but no case has verified it"]],
]);

const COVERAGE = {
  choices: ["backend", "place", "device", "dtype", "standing"],
  draw: drawCoverage,
  casesOf: (cell) =>
    report.cases.filter((one) =>
      kernelRowsOf(one).some((row) => [`${row} ${one.dtype}`, `${row} ${terms.anyDtype}`].includes(cell)),
    ),
  whyNone: () => "No case has verified this kernel.",
};

const registryOf = (one) => (one.registry ??= whereOf(one, kindOf(one.place), terms.eager));
const kernelRowOf = (name, one) => `${name} on ${registryOf(one)}`;
const kernelRowsOf = (one) => (one.redirect ? [] : (one.kernels ?? []).map((k) => kernelRowOf(k, one)));
const headings = (...names) => make("tr", {}, names.map((name) => make("th", {}, name)));

function drawCoverage(cases) {
  if (!report.coverage.length) return drawNone("No case ran on a place that declares its kernels.");
  const places = report.coverage.filter(
    (one) =>
      allows("backend", one.backend) && allows("device", one.model) &&
      [one.place, ""].includes(kindOf(state.place)),
  );
  const [withCases, isFound] = [new Set(cases.flatMap(kernelRowsOf)), searchFor(state.search)];
  // A kernel that has no case is found by its own name and its card's.
  const isWanted = (row) =>
    withCases.has(row.title) || (!state.outcomes && isFound(row, () => [row.name, row.place.model]));
  const hasStanding = (row) => [...row.standings.values()].some((own) => allows("standing", own));
  const rows = places.flatMap(kernelsOf).filter((row) => hasStanding(row) && isWanted(row));
  rows.sort((a, b) => compare(a.name, b.name));

  const dtypes = distinct(rows.flatMap((row) => [...row.standings.keys()])).sort(byDtype);
  const draw = (page) =>
    make(
      "table",
      { class: "matrix kernels" },
      make("thead", {}, make("tr", {}, make("th", { class: "name" }, "kernel"),
        make("th", { class: "first" }, "place"), dtypes.map(drawDtype))),
      make("tbody", {}, page.map((row) => drawKernel(row, dtypes))),
    );
  const isChosen = (row) => state.cell.startsWith(`${row.title} `);
  const declaring = report.coverage.filter((one) => Object.keys(one.kernels).length);
  const empty = drawEmpty(declaring, "kernel", "No place of this report declares its kernels.");
  const key = ([standing, [tone, sign, meaning]]) => [swatch(tone, sign), `${standing}: ${meaning}`];
  return [
    places.length > 0 && drawCoverageTotals(places),
    paged(rows, { size: MOST_ROWS, noun: "row", draw, isChosen, empty }),
    rows.length > 0 && drawLegend([...[...KERNEL_SIGNS].map(key), "empty: not declared"]),
  ];
}

function kernelsOf(place) {
  return Object.entries(place.kernels).map(([name, own]) => {
    const pairs = Object.entries(own)
      .filter(([dtype]) => dtype === terms.anyDtype || allows("dtype", dtype))
      .map(([dtype, standing]) => [dtype, standing === "never" ? "never verified" : standing]);
    return { name, place, title: kernelRowOf(name, place), standings: new Map(pairs) };
  });
}

function drawCoverageTotals(places) {
  const share = ({ verified, declared }) =>
    make("td", {}, declared > 0
      ? [make("progress", { value: verified, max: declared }), ` ${number(verified)} of ${number(declared)}`]
      : "none declared");
  const row = (one) =>
    make("tr", {}, make("td", {}, registryOf(one)),
      one.forward.declared + one.gradient.declared
        ? [make("td", {}, `${one.percent}%`), share(one.forward), share(one.gradient)]
        : make("td", { colspan: 3 }, "declares no kernels"));
  return make("div", { class: "totals" }, make("table", { class: "list" },
    headings("place", "verified", "forward", "gradient"), places.map(row)));
}

function drawKernel({ name, place, title, standings }, dtypes) {
  const cell = (dtype, index) => {
    const standing = standings.get(dtype);
    const button = standing && drawSign(`${title} ${dtype}`, standing, ...KERNEL_SIGNS.get(standing));
    return make("td", { class: index ? null : "first" }, button);
  };
  return make("tr", {}, drawName(name), make("td", { class: "where" }, registryOf(place)), dtypes.map(cell));
}
