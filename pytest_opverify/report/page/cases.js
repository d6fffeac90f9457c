// The list of cases beside the view, and all that is known about one of them.

const CASES_PER_PAGE = 50;
const ALL_WRONG = 9;

const isWrong = (one) => terms.failing.includes(one.outcome) || one.outcome === "xfailed";
const isChosenCase = (one) => state.case.startsWith(one.id) && state.case === nameOfCase(one);

// A merged report may have one id on several cards, and with several versions of a backend.
function nameOfCase(one) {
  const version = report.devices[one.device]?.version;
  return [one.id, one.operator, one.where, one.dtype, version].filter(Boolean).join(" ");
}

function drawCases(cases, empty) {
  const isOpen = (one, index) => (state.case ? isChosenCase(one) : index === 0);
  const draw = (page) => page.map((one, index) => drawCase(one, isOpen(one, index)));
  return [
    make("h2", { tabindex: -1 }, state.cell || "Cases, worst first"),
    state.cell &&
      make("div", { class: "bar ways" },
        make("button", { click: returnToCell }, "Back to the table"),
        make("button", { click: () => choose("") }, "All cases")),
    paged(cases, { size: CASES_PER_PAGE, noun: "case", draw, isChosen: isChosenCase, empty }),
  ];
}

function drawCase(one, isOpen) {
  const complete = () => element.children.length > 1 || element.append(drawDetails(one));
  const click = () => {
    complete();
    if (!element.open) remember({ case: nameOfCase(one) });
    else if (isChosenCase(one)) remember({ case: "" });
  };
  const card = MODELS.length > 1 && one.model && make("span", { class: "card" }, ` on ${one.model}`);
  const summary = make("summary", { click }, badge(one.outcome), make("bdi", {}, one.id), card);
  const element = make("details", { class: "case", open: isOpen ? "" : null }, summary);
  if (isOpen) complete();
  element.addEventListener("toggle", complete);
  return element;
}

function drawDetails(one) {
  const list = (items) => (items ?? []).join(", ");
  const samples = Object.entries(one.samples ?? {}).map(([fate, count]) => `${count} ${fate}`);
  const aspects = Object.entries(one.aspects ?? {}).map((pair) => pair.join(": "));
  const faults = one.faults?.map(([family, kind]) => (family ? `${kind} (${family})` : kind));
  // Both the share and the ulp are of the comparisons that agreed, and say nothing of a failure.
  const hasShare = one.share !== undefined && !isWrong(one);
  return make(
    "div",
    {},
    one.message && make("pre", { class: "message" }, one.message),
    (one.pictures ?? []).map(drawPicture),
    one.rerun && drawRerun(one.rerun),
    facts([
      ["case", titleOf(one.operator, hostOf(one), one.dtype)],
      ["reason", one.reason],
      ["recording", one.recording && `${one.recording}, ${counted(one.calls ?? 0, "call")}`],
      ["kind of error", list(faults)],
      ["tries", describeTries(one)],
      ["device", one.device !== undefined && describeDevice(report.devices[one.device])],
      ["tolerance", hasShare && `at most ${percent(one.share)}% of a bound used`],
      [isWrong(one) ? "error where it agreed" : "largest error", describeUlp(one)],
      ["duration", one.seconds !== undefined && `${roughly(one.seconds)} s`],
      ["support", aspects.join("; ")],
      ["kernels", list(one.kernels)],
      ["samples", samples.join("; ")],
      ["failed families", list(one.failed_families)],
      ["proves nothing", list(one.weaknesses)],
      ["overlooked", list(one.overlooked)],
      ["documented difference", list(one.differences)],
      ["saved as", list(one.saved)],
      ["run", report.runs.length > 1 && nameOfRun(report.runs[one.run])],
    ]),
  );
}

function describeTries({ tries = [], is_known_flaky: isKnown }) {
  const [failed, total] = [1, 2].map((index) => tries.reduce((sum, run) => sum + run[index], 0));
  const parts = [total && `failed ${failed} of ${total}`, isKnown && "known to be flaky"];
  return parts.filter(Boolean).join("; ");
}

function describeUlp({ ulp, scaled_ulp: scaled }) {
  const parts = [
    ulp !== undefined && `${roughly(ulp)} ulp`,
    scaled !== undefined && `${roughly(scaled)} ulp of the output's largest value`,
  ];
  return parts.filter(Boolean).join("; ");
}

function drawRerun(command) {
  const text = make("pre", { class: "rerun" }, command);
  const status = make("p", { role: "status" });
  const copy = async () => {
    fill(status);
    try {
      await navigator.clipboard.writeText(command);
      fill(status, "Copied.");
    } catch {
      getSelection().selectAllChildren(text);
      fill(status, "Not copied: the browser does not allow it. The command is selected instead.");
    }
  };
  return make("div", { class: "command" }, text, make("button", { click: copy }, "Copy"), status);
}

function drawPicture(picture) {
  const [height, width] = [picture.rows.length, picture.rows[0]?.length ?? 0];
  const what = `${picture.output}${picture.family ? ` (${picture.family})` : ""}`;
  const wrong = `${picture.complete ? "" : "at least "}${number(picture.wrong)} wrong`;
  const shape = `(${picture.shape.join(", ")}${picture.shape.length === 1 ? "," : ""})`;
  const caption = `${what}, shape ${shape}: ${wrong}.`;
  const canvas = make("canvas", { width, height, role: "img", "aria-label": caption });
  const context = canvas.getContext("2d");
  picture.rows.forEach((row, y) => {
    [...row].forEach((digit, x) => {
      context.fillStyle = `rgb(214 40 40 / ${digit > 0 ? 0.35 + (0.65 * digit) / ALL_WRONG : 0})`;
      context.fillRect(x, y, 1, 1);
    });
  });
  canvas.style.width = `min(100%, ${24 * width}px)`;
  canvas.style.height = `${Math.min(24 * height, Math.max(96, 4 * height))}px`;
  const axes = picture.shape.length > 1 ? " The last axis runs across, the others down." : "";
  return make("figure", {}, canvas, make("figcaption", {}, caption + axes));
}
