// The report, the names of its places and cards, and the colour and sign of each outcome.

const report = JSON.parse(byId("data").textContent);
const terms = report.terms;
const comparison = report.comparison;
const RANKS = new Map(terms.worstFirst.map((outcome, rank) => [outcome, rank]));
const SHARE_STEPS = [0.1, 0.5, 0.9];
const TONES = {
  verified: "",
  fatal: "!",
  failed: "\u00d7",
  flaky: "~",
  known: "k",
  doubtful: "?",
  lacking: "n",
  skipped: "s",
  missing: "\u2013",
};

function toneOf(outcome) {
  if (["verified", "skipped", "flaky"].includes(outcome)) return outcome;
  if (outcome === "not implemented") return "lacking";
  if (outcome === "xfailed") return "known";
  if (["crashed", "timed out", "unfinished", "broken"].includes(outcome)) return "fatal";
  if (terms.failing.includes(outcome)) return "failed";
  return terms.notRun.includes(outcome) ? "missing" : "doubtful";
}

const worstFirst = (a, b) =>
  RANKS.get(a.outcome) - RANKS.get(b.outcome) || (b.share ?? 0) - (a.share ?? 0);
const byDtype = (a, b) => terms.dtypes.indexOf(a) - terms.dtypes.indexOf(b);
const stepOf = (share) => SHARE_STEPS.filter((step) => share >= step).length;
const percent = (share) => Math.round(100 * share);
const kindOf = (place) => place.split(":")[0];
const placeOf = (one) => (one.redirect ? `${one.place} on ${one.redirect}` : one.place);
const badge = (outcome, text = outcome) => make("span", { class: `badge ${toneOf(outcome)}` }, text);
const swatch = (classes, sign) => make("span", { class: `swatch ${classes}` }, sign);
const drawLegend = (keys) =>
  make("div", { class: "bar legend" }, keys.map((key) => make("span", {}, key)));

for (const one of report.cases) one.model = report.devices[one.device]?.model ?? "";
for (const one of [...report.coverage, ...report.support.columns]) one.model = one.device;

const siteOf = (one) => `${one.backend} ${kindOf(one.redirect || one.place)}`;
const MODELS = distinct(report.devices.map((device) => device.model));
const MIXED_SITES = new Set(
  [...grouped([...report.cases, ...report.coverage].filter((one) => one.model), siteOf)]
    .filter(([, own]) => own.some((one) => one.model !== own[0].model))
    .map(([site]) => site),
);

// The card is named only where the backend and the place leave it open.
const cardOf = (one) => (MIXED_SITES.has(siteOf(one)) ? one.model || "no device" : "");

function hostOf(one, place = placeOf(one), mode = one.mode) {
  return [one.backend, mode !== terms.eager && mode, place].filter(Boolean).join(" ");
}

function whereOf(one, place, mode) {
  const card = cardOf(one);
  return hostOf(one, place, mode) + (card && ` (${card})`);
}

// A cell's title is also its name in the address.
const titleOf = (row, where, dtype) => `${row} on ${where} ${dtype}`;

for (const one of report.cases) one.where = whereOf(one);
report.cases.sort(worstFirst);
