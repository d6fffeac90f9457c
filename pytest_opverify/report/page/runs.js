// What is known about the runs: devices, versions, seed, and what went wrong outside the cases.

const RUN_STATES = new Map([
  ["running", "had not ended when this was written"],
  ["interrupted", "was interrupted"],
  ["killed", "was killed"],
]);

const describeDevice = (device) =>
  `${device.place} is ${device.name} (${`${device.backend} ${device.version}`.trim()})`;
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

function drawRuns() {
  const runs = report.runs;
  const seeds = [...new Set(runs.map((run) => run.seed))].join(", ");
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
  const cutShort = runs
    .filter((run) => RUN_STATES.has(run.state))
    .map((run) => `The run of ${nameOfRun(run)} ${RUN_STATES.get(run.state)}.`);
  const errors = runs.flatMap((run) => run.errors);
  const stale = runs.flatMap((run) => run.stale);
  return [
    make("details", {}, make("summary", {}, `${title}, seed ${seeds}, ${size}`), devices, about),
    cutShort.map((text) => make("p", { class: "alert" }, text)),
    folded(`${counted(errors.length, "error")} outside the cases`, "alert", errors),
    folded(`${counted(stale.length, "stale known failure")}`, "notice", stale),
  ];
}
