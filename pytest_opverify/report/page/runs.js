// The verdict, and what is known about the runs: devices, versions, seed, errors outside the cases.

const describeDevice = (device) =>
  `${device.place} is ${device.name} (${`${device.backend} ${device.version}`.trim()})`;
const asSentence = (text) => text[0].toUpperCase() + text.slice(1);
const nameOfRun = (run) => `${run.started.replace("T", " ")} on ${run.host}`;

function facts(pairs) {
  const rows = pairs.filter(([, value]) => value);
  return make("dl", {}, rows.map(([key, value]) => [make("dt", {}, key), make("dd", {}, value)]));
}

function folded(summary, classes, lines) {
  if (!lines.length) return null;
  const list = make("pre", {}, lines.join("\n"));
  return make("details", { class: classes }, make("summary", {}, summary), list);
}

function drawVerdict() {
  const { text, is_green: isGreen } = report.verdict;
  const isWorse = comparison?.is_worse;
  // The verdict names only the first few of the missing shards.
  const notes = distinct([...report.missing, ...(comparison?.gaps ?? [])])
    .filter((note) => !text.includes(note.slice(0, -1)))
    .map(asSentence);
  const own = isGreen && isWorse ? `On its own: ${text}` : text;
  const lines = [own, comparison && [warningOf(comparison), comparison.summary]];
  if (isGreen && isWorse) lines.reverse();
  const paragraphs = [...lines, notes.join(" ")].map((line) => line && make("p", {}, line));
  return make("div", { class: isGreen && !isWorse ? "green" : "alert" }, paragraphs);
}

function warningOf({ is_worse: isWorse, gaps, changes }) {
  const isOnlyGaps = gaps.length && !changes.some(isRegression);
  const text = isOnlyGaps ? "The comparison is incomplete. " : "Worse than the earlier run. ";
  return isWorse && make("strong", {}, text);
}

function drawRuns() {
  const runs = report.runs;
  const seeds = distinct(runs.map((run) => run.seed)).join(", ");
  const title = runs.length === 1 ? nameOfRun(runs[0]) : counted(runs.length, "run");
  const hardware = new Set(report.devices.map((device) => `${device.place} ${device.name}`));
  const size = `${counted(report.cases.length, "case")}, ${counted(hardware.size, "device")}`;
  const about = runs.map((run) =>
    facts([
      ["run", `${nameOfRun(run)}, ${run.state} after ${number(run.seconds)} s`],
      ["command", run.command],
      ["seed", run.seed],
      ["exit status", String(run.exit_status ?? "")],
      ["versions", Object.entries(run.versions).map((pair) => pair.join(" ")).join(", ")],
    ]),
  );
  const devices = facts(report.devices.map((device) => ["device", describeDevice(device)]));
  const errors = runs.flatMap((run) => run.errors);
  const stale = runs.flatMap((run) => run.stale);
  return [
    make("details", {}, make("summary", {}, `${title}, seed ${seeds}, ${size}`), devices, about),
    folded(`${counted(errors.length, "error")} outside the cases`, "alert", errors),
    folded(`${counted(stale.length, "stale known failure")}`, "notice", stale),
  ];
}
