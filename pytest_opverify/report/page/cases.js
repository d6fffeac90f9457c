// The list of cases beside the view, and all that is known about one of them.

const CASES_PER_PAGE = 50;
const ALL_WRONG = 9;

function showCases(title, cases) {
  const draw = (shown) => shown.map((one, index) => drawCase(one, index === 0));
  fill(byId("cases"), make("h2", {}, title), paged(cases, CASES_PER_PAGE, "case", draw));
}

function drawCase(one, isOpen) {
  const summary = make("summary", {}, badge(one.outcome), make("bdi", {}, one.id));
  const element = make("details", { class: "case", open: isOpen ? "" : null }, summary);
  const complete = () => element.children.length > 1 || element.append(drawDetails(one));
  if (isOpen) complete();
  else summary.addEventListener("click", complete);
  element.addEventListener("toggle", complete);
  return element;
}

function drawDetails(one) {
  const list = (items) => (items ?? []).join(", ");
  const samples = Object.entries(one.samples ?? {}).map(([fate, count]) => `${count} ${fate}`);
  return make(
    "div",
    {},
    one.message && make("pre", { class: "message" }, one.message),
    (one.pictures ?? []).map(drawPicture),
    one.rerun && drawRerun(one.rerun),
    facts([
      ["case", `${one.operator} on ${whereOf(one)} ${one.dtype}`],
      ["reason", one.reason],
      ["device", one.device !== undefined && describeDevice(report.devices[one.device])],
      ["tolerance", one.share !== undefined && `at most ${percent(one.share)}% of a bound used`],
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

function drawRerun(command) {
  const text = make("pre", { class: "rerun" }, command);
  const copy = async () => {
    // Where the browser keeps the clipboard from this page, the command is at least selected.
    getSelection().selectAllChildren(text);
    await navigator.clipboard?.writeText(command).catch(() => {});
  };
  return make("div", { class: "command" }, text, make("button", { click: copy }, "Copy"));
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
