// The tabs, and the way from a cell to its cases and back.
//
// A view names the lists of filters that it obeys (`choices`), draws itself from the filtered cases
// (`draw`), and finds the cases of a cell (`casesOf`) or says why it has none (`whyNone`).

const VIEWS = new Map();
if (ANSWERS.length && report.cases.every((one) => one.recording)) VIEWS.set("Recordings", RECORDINGS);
VIEWS.set("Matrix", MATRIX).set("Support", SUPPORT).set("Coverage", COVERAGE);
if (ANSWERS.length) VIEWS.set("Recordings", RECORDINGS);
if (comparison) VIEWS.set("Changes", CHANGES);
let drawnFor;

const currentView = () => VIEWS.get(state.view);
const currentTab = () => byId("tabs").querySelector("[aria-pressed=true]");
const markedCell = () => byId("view").querySelector("[aria-current]");
const chosenCell = () =>
  state.cell && [...byId("view").querySelectorAll("button")].find((one) => one.value === state.cell);

function drawCell(title, attributes, content) {
  const current = title === state.cell ? "true" : null;
  const click = () => choose(title);
  return make("button", { ...attributes, value: title, "aria-current": current, click }, content);
}

// The view keeps its page and its scroll position for as long as it can.
function showView(cases) {
  const wanted = JSON.stringify({ ...state, cell: "", case: "" });
  if (wanted !== drawnFor || (state.cell && !chosenCell())) fill(byId("view"), currentView().draw(cases));
  drawnFor = wanted;
  ignoreUnless(chosenCell(), "cell");
  markedCell()?.removeAttribute("aria-current");
  if (state.cell) chosenCell().ariaCurrent = true;
}

function showCases(cases) {
  const view = currentView();
  const own = state.cell ? view.casesOf(state.cell, cases) : (view.cases?.() ?? cases);
  const whyNone = () => drawNone(view.whyNone?.(state.cell) ?? "No case has tried this.");
  ignoreUnless(own.some(isChosenCase), "case");
  const empty = !own.length && (state.cell ? whyNone : (view.drawNoCase ?? drawNoCase))();
  fill(byId("cases"), drawCases(own, empty));
}

function redraw() {
  for (const tab of byId("tabs").children) tab.ariaPressed = tab.textContent === state.view;
  updateFilters();
  const cases = filteredCases();
  showView(cases);
  showCases(cases);
}

function go(changes, isTyping) {
  remember({ cell: "", case: "", ...changes }, isTyping);
  redraw();
}

function choose(cell) {
  go({ cell });
  goToCases();
}

function goToCases() {
  byId("cases").querySelector("h2").focus({ preventScroll: true });
  // In a narrow window the cases lie below the view. In a wide one this moves nothing.
  byId("cases").scrollIntoView();
  if (state.case) byId("cases").querySelector("[open]").scrollIntoView({ block: "nearest" });
}

function goToCell(cell) {
  cell.focus({ preventScroll: true });
  cell.scrollIntoView({ block: "center", inline: "center" });
}

function returnToCell() {
  showView(filteredCases());
  if (state.cell) goToCell(chosenCell());
}

function followAddress() {
  const left = markedCell();
  readAddress();
  ignoreUnless(VIEWS.has(state.view), "view");
  state.view ||= [...VIEWS.keys()][0];
  ignoreUnknownFilters();
  redraw();
  if (state.cell) goToCell(chosenCell());
  if (state.cell || state.case) goToCases();
  else if (left?.isConnected) goToCell(left);
}

const drawTab = (view) => make("button", { click: () => go({ view }) }, view);

fill(byId("totals"), Object.entries(TOTALS).map(drawChip));
fill(byId("verdict"), drawVerdict());
fill(byId("runs"), drawRuns());
fill(byId("tabs"), [...VIEWS.keys()].map(drawTab));
fill(byId("filters"), drawFilters());
byId("cases").addEventListener("keydown", (event) => event.key === "Escape" && returnToCell());
history.scrollRestoration = "manual";
addEventListener("hashchange", followAddress);
followAddress();
