// For each recording and device: the share of its calls that is verified, and what the others lack.

const OPERATORS_PER_PAGE = 500;
const GAP_TONES = { wrong: "failed", missing: "lacking", "falls back": "doubtful", "no verdict": "skipped" };
const ANSWERS = report.recordings ?? [];

const RECORDINGS = {
  choices: Object.keys(FIELDS),
  draw: drawRecordings,
  casesOf: (cell) => report.cases.filter((one) => gapCellsOf(one).includes(cell)),
};

const replayOf = (one) => `${one.recording} on ${hostOf(one)}`;
const nameOfAnswer = (answer) => replayOf(answer) + (answer.device && ` (${answer.device})`);
const gapCellOf = (operator, answer, standing, reason) =>
  `${operator} in ${nameOfAnswer(answer)}: ${standing}${reason && ` (${reason})`}`;
const ANSWERS_BY_REPLAY = grouped(ANSWERS, replayOf);

// A case without a device counts for every model of its place.
const gapCellsOf = (one) =>
  (one.gapCells ??= ((one.gap && ANSWERS_BY_REPLAY.get(replayOf(one))) ?? [])
    .filter((answer) => [answer.device, ""].includes(one.model))
    .map((answer) => gapCellOf(one.operator, answer, ...one.gap)));

// The filters choose devices and operators. The figures always stand for all of the cases.
function drawRecordings(cases) {
  const answers = ANSWERS.filter((answer) =>
    ["backend", "place", "device", "mode"].every((name) => allows(name, answer[name])));
  const all = answers.flatMap((answer) =>
    answer.gaps.flatMap((gap) =>
      gap.operators.map((one) =>
        ({ ...one, answer, gap, title: gapCellOf(one.operator, answer, gap.standing, gap.reason) }))));
  const wanted = new Set(cases.flatMap(gapCellsOf));
  const draw = (page) =>
    [...grouped(page, (one) => one.answer)].map(([answer, own]) =>
      make("section", { class: "answer" }, make("h2", {}, nameOfAnswer(answer)),
        make("dl", {}, [...grouped(own, (one) => one.gap)].map(drawGap))));
  const isChosen = (one) => one.title === state.cell;
  const empty = drawEmpty(answers.length ? all : ANSWERS, "operator", "Every call that was replayed is verified.");
  const shown = all.filter((one) => wanted.has(one.title));
  return [
    answers.length > 0 && drawAnswers(answers),
    paged(shown, { size: OPERATORS_PER_PAGE, noun: "item", draw, isChosen, empty }),
  ];
}

function drawAnswers(answers) {
  const cells = (one) => [
    [nameOfAnswer(one), one.redirect && make("div", {}, badge("redirected", "redirected, so never verified"))],
    [make("progress", { value: one.verified, max: one.calls }), " ",
      make("b", {}, `${one.percent.toLocaleString("en-US", { maximumSignificantDigits: 3 })}%`)],
    `${number(one.verified)} of ${number(one.calls)}`,
    `${number(one.verified_cases)} of ${number(one.cases)}`,
    one.not_run > 0 && counted(one.not_run, "call"),
  ];
  const row = (one) => make("tr", {}, cells(one).map((cell) => make("td", {}, cell)));
  return make("div", { class: "totals" }, make("table", { class: "list answers" },
    headings("recording", "verified", "calls", "distinct calls", "not run"), answers.map(row)));
}

function drawGap([{ standing, reason }, operators]) {
  const isKnown = standing === "wrong" && reason;
  const draw = ({ operator, calls, of, title }) =>
    make("span", {}, drawCell(title, { class: "link", title }, make("bdi", {}, operator)),
      ` (${calls < of ? `${number(calls)} of ` : ""}${counted(of, "call")})`);
  return [
    make("dt", {}, make("span", { class: `badge ${isKnown ? "known" : GAP_TONES[standing]}` },
      isKnown ? `${standing} (${reason})` : standing)),
    make("dd", {}, !isKnown && reason && make("p", {}, reason), operators.map(draw)),
  ];
}
