// The report, and the colour and sign of each outcome.

const report = JSON.parse(byId("data").textContent);
const terms = report.terms;
const RANKS = new Map(terms.worstFirst.map((outcome, rank) => [outcome, rank]));
const SHARE_STEPS = [0.1, 0.5, 0.9];
const TONES = {
  verified: "",
  fatal: "!",
  failed: "\u00d7",
  known: "k",
  doubtful: "?",
  skipped: "s",
  missing: "\u2013",
};

function toneOf(outcome) {
  if (outcome === "verified" || outcome === "skipped") return outcome;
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
const placeOf = (one) => (one.redirect ? `${one.place} on ${one.redirect}` : one.place);
const backendOf = (one) => (one.mode === terms.eager ? one.backend : `${one.backend} ${one.mode}`);
const whereOf = (one) => `${backendOf(one)} ${placeOf(one)}`.trim();
const badge = (outcome) => make("span", { class: `badge ${toneOf(outcome)}` }, outcome);

function legend() {
  const key = (classes, sign, text) =>
    make("span", {}, make("span", { class: `swatch ${classes}` }, sign), text);
  const limits = [...SHARE_STEPS.map((step) => `<${percent(step)}`), "more"];
  const meanings = {
    failed: "failed",
    fatal: "crashed, timed out or broken",
    known: "known failure",
    doubtful: "not verified",
    skipped: "skipped",
    missing: "not run",
  };
  return make(
    "div",
    { class: "bar legend" },
    make(
      "span",
      {},
      limits.map((text, step) => make("span", { class: `swatch verified step${step}` }, text)),
      "verified, % of the tolerance used",
    ),
    Object.entries(meanings).map(([tone, text]) => key(tone, TONES[tone], text)),
  );
}
