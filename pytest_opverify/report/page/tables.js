// The other views: kernel coverage, and the changes since an earlier run.

const STANDINGS = new Map([
  ["failing", ["failed", TONES.failed]],
  ["never", ["missing", TONES.missing]],
  ["verified", ["verified step0", "\u2713"]],
]);

const kindOf = (place) => place.split(":")[0];
const headings = (...names) => make("tr", {}, names.map((name) => make("th", {}, name)));

function drawCoverage(filter) {
  const isChosen = ({ backend, place }) =>
    [backend, ""].includes(filter.backend) && [place, ""].includes(kindOf(filter.place));
  const places = report.coverage.filter(isChosen);
  const rows = places.flatMap((place) =>
    Object.entries(place.kernels)
      .filter(([name]) => filter.words.every((word) => name.toLowerCase().includes(word)))
      .map(([name, own]) => {
        const pairs = Object.entries(own).filter(([dtype]) => [dtype, ""].includes(filter.dtype));
        return { name, place, standings: new Map(pairs) };
      }),
  );
  const shown = rows.filter((row) => [...row.standings.values()].some(filter.allowsStanding));
  const dtypes = [...new Set(shown.flatMap((row) => [...row.standings.keys()]))].sort(byDtype);
  const draw = (page) =>
    make(
      "table",
      { class: "matrix kernels" },
      make("thead", {}, make("tr", {}, make("th", { class: "name" }, "kernel"),
        make("th", { class: "first" }, "place"), dtypes.map(drawDtype))),
      make("tbody", {}, page.map((row) => drawKernel(row, dtypes))),
    );
  return [drawCoverageTotals(places), paged(shown, MOST_ROWS, "kernel", draw)];
}

function drawCoverageTotals(places) {
  if (!places.length) return make("p", {}, "No case ran on a place that declares its kernels.");
  const share = ({ verified, declared }) =>
    make("td", {}, declared > 0 && [
      make("progress", { value: verified, max: declared }),
      ` ${number(verified)} of ${number(declared)}`,
    ]);
  const row = (one) =>
    make("tr", {}, make("td", {}, `${one.backend} ${one.place}`),
      one.forward.declared + one.gradient.declared
        ? [make("td", {}, `${one.percent}%`), share(one.forward), share(one.gradient)]
        : make("td", { colspan: 3 }, "declares no kernels by dtype"));
  return make("table", { class: "list totals" },
    headings("place", "verified", "forward", "gradient"), places.map(row));
}

function drawKernel({ name, place, standings }, dtypes) {
  const where = `${place.backend} ${place.place}`;
  const cell = (dtype, index) => {
    const td = make("td", { class: index ? null : "first" });
    if (!standings.has(dtype)) return td;
    const [classes, sign] = STANDINGS.get(standings.get(dtype)) ?? STANDINGS.get("never");
    const label = `${name} on ${where} ${dtype}: ${standings.get(dtype).replace("never", "never verified")}`;
    const isItsCase = (one) =>
      one.kernels?.includes(name) && one.dtype === dtype && !one.redirect &&
      one.backend === place.backend && kindOf(one.place) === place.place;
    const click = () => showCases(label, report.cases.filter(isItsCase));
    td.append(make("button", { class: classes, title: label, "aria-label": label, click }, sign));
    return td;
  };
  return make("tr", {}, make("th", { scope: "row", class: "name" }, make("bdi", {}, name)),
    make("td", { class: "where" }, where), dtypes.map(cell));
}

function drawChanges(changes) {
  const fields = ["id", "operator", "backend", "place", "dtype", "mode"];
  const row = (change) => {
    const isIt = (one) => fields.every((field) => one[field] === change[field]);
    const click = () => showCases(change.kind, report.cases.filter(isIt));
    const cells = [
      change.kind,
      change.before && badge(change.before),
      change.outcome && badge(change.outcome),
      make("button", { class: "link", click }, change.id),
      make("bdi", {}, change.model),
    ];
    return make("tr", {}, cells.map((content) => make("td", {}, content)));
  };
  const draw = (page) =>
    make("table", { class: "list changes" }, headings("change", "before", "now", "case", "device"),
      page.map(row));
  return paged(changes, MOST_ROWS, "change", draw);
}
