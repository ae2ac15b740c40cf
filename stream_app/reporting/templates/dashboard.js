// Renders GET /status every second. Each `render` function returns the children of one section; none hides it.

const POLL_MILLISECONDS = 1000;
const FETCH_TIMEOUT_MILLISECONDS = 5000;
const MAX_MODEL_ROWS = 6;
const HEALTH = { healthy: ["Healthy", "better"], waiting: ["Waiting", "accent"], warning: ["Needs attention", "unclear"], critical: ["Critical", "worse"] };
const STATE_STYLES = { active: "better", promoted: "better", rejected: "worse", failed: "worse", "rolled back": "worse", inconclusive: "unclear", waiting: "unclear", "passed, waiting": "unclear" };
const REDIS_UNAVAILABLE = "Unknown while Redis is unavailable.";

function renderHealth({ summary }) {
  const [name, style] = HEALTH[summary.health];
  return [
    h(`div.health-state.${style}`, name),
    h("div", summary.headline),
    summary.problems.map(({ message, action, severity }) =>
      h(`div.problem.${HEALTH[severity][1]}`, h("div", createProse(message)), action !== summary.next_step && action && h("small", createProse(action)))),
  ];
}

function renderServing({ summary: { slices, routes } }) {
  let x = 0;
  const getStyle = ({ arm }, index) => `arm-${arm}.variant-${index % 3}`;
  const bars = slices.map((slice, index) => {
    x += 100 * slice.fraction;
    return h(`rect.${getStyle(slice, index)}`, { x: `${x - 100 * slice.fraction}%`, width: `${100 * slice.fraction}%`, y: -2, height: 16 });
  });
  return [
    slices.length ? h("svg.split", { "aria-hidden": true }, bars) : createNote("No worker ranks."),
    slices.map((slice, index) => h("div.slice", h(`span.swatch.${getStyle(slice, index)}`, h("b", formatPercent(slice.fraction))), h("span", slice.description))),
    routes.length > 0 && h("h3", "Except where"),
    routes.map(({ condition, description }) => h("div", h("b", condition), `: ${description}`)),
  ];
}

function renderTiles({ throughput, totals, time }) {
  const { history, rate, p50, p99, lag, lag_time, is_lag_stale } = throughput;
  const period = totals.since === null ? "" : ` in ${formatDuration(time - totals.since)}`;
  const lagDetail = is_lag_stale && lag !== null ? `as of ${formatDuration(time - lag_time)} ago` : "searches waiting";
  const createTile = (title, figure, detail, keys, format, isStale) =>
    h(isStale ? "section.stale" : "section", h("small", title), h("div.figure", figure, " ", h("span.muted", detail)), createSparkline(history, keys, format));
  return [
    createTile("Rankings per second", rate < 10 ? formatNumber(Math.round(10 * rate) / 10) : formatInteger(rate), `${formatInteger(sum(Object.values(totals.searches)))} ranked${period}`, ["rate"], formatInteger),
    createTile("Median latency", p50 === null ? "–" : formatLatency(p50), p50 === null ? "no recent search" : `p99 ${formatLatency(p99)}`, ["p50", "p99"], formatLatency),
    createTile(is_lag_stale && lag !== null ? "Lag (stale)" : "Lag", lag === null ? "–" : formatInteger(lag), lagDetail, ["lag"], formatInteger, is_lag_stale),
    createTile("Dead letters", formatInteger(sum(Object.values(totals.dead_letters))), period, ["dead_letters"], formatInteger),
  ];
}

function renderLift({ traffic, time }, policy) {
  if (!policy) return createNote(REDIS_UNAVAILABLE);
  const scope = document.getElementById("scope").value;
  const [rows, lift] = [policy.readings[scope], policy.lift[scope]];
  const subject = scope === "model" ? policy.serving : "all models so far";
  if (!rows.length) {
    if (!policy.model_name) return createNote("No model is active, so there is nothing to compare with default weights.");
    return createNote(`Too few searches by ${subject} have passed their attribution window yet.`);
  }
  const pause = { off: "paused", shadow: "outcome metrics paused" }[traffic];
  return h(traffic === "off" ? "div.paused" : "div",
    createNote(pause && [createBadge(pause, "unclear"), " "],
      `${capitalize(subject)}: ${formatSearches(lift.searches)}`,
      lift.holdback > 0 && `, and ${formatInteger(lift.holdback)} in the control`,
      lift.updated_at ? `; the newest was ${formatRelativeTime(lift.updated_at, time)}. ` : ". ", "Bars are 95% intervals; right is better."),
    rows.map((row, index) => [row.stakeholder !== rows[index - 1]?.stakeholder && h("h3", row.stakeholder), createLiftRow(row)]));
}

const describeVersion = (version) => (version === null ? "default weights" : `model ${version}`);

function renderSeries({ time }, policy) {
  const allSeries = policy?.lift_series ?? [];
  const metric = updateSelect("series-metric", allSeries.map((series) => [series.metric, series.label]));
  const series = allSeries.find((candidate) => candidate.metric === metric);
  if (!series) return null;
  const swaps = policy.history.toReversed()
    .filter((event) => !policy.model_file && !event.action.endsWith("exploring"))
    .filter((event, index, events) => event.number !== (events[index - 1]?.number ?? null))
    .map((event) => ({ time: event.time, label: describeVersion(event.number) }));
  return [createNote(`The change in ${series.label} in each period, with its 95% interval. Dashed lines are model swaps.`), createSeriesChart(series, swaps, time)];
}

function renderExperiment({ experiment, time }) {
  if (!experiment) return null;
  const comparisons = experiment.comparisons.filter(({ readings }) => readings.length)
    .toSorted((a, b) => (b.baseline in experiment.fractions) - (a.baseline in experiment.fractions)); // the deciding ones first
  return [
    h("p", h("b", experiment.name), ` started ${formatRelativeTime(experiment.started, time)}. `, h(experiment.winner ? "b.better" : "span", experiment.conclusion)),
    comparisons.length > 0 && createNote("These intervals stay valid however often they are read."),
    comparisons.map(({ policy, baseline, readings }) => [h("h3", `${policy} against ${baseline}`), readings.map(createLiftRow)]),
  ];
}

function describeEvent({ action, number }) {
  const target = action.endsWith("exploring") ? "" : ` ${action === "rolled back" ? "to " : ""}${describeVersion(number)}`;
  return capitalize(action) + target;
}

function renderModels({ error, models, model_states, policies, time }, policy) {
  if (error) return createNote(REDIS_UNAVAILABLE);
  const fileNote = policy?.model_file && h("p", `The workers serve ${policy.serving}, and ignore the registry.`);
  const shown = models.filter(({ number }, index) => index < MAX_MODEL_ROWS || model_states[number] === "active");
  const rows = shown.map(({ number, policy: policyName, method, created, verdict: gate }) => {
    const state = model_states[number];
    return h("div.row.model",
      h("div", h("b", `Model ${number} `), createBadge(state ?? "other definition", STATE_STYLES[state]), h("small", `policy ${policyName}`), h("small", `${method}, ${formatRelativeTime(created, time)}`)),
      gate && h("div", gate.reason,
        h("small", `Evaluated on ${formatSearches(gate.searches)}.`, gate.needed && ` About ${formatSearches(gate.needed)} in the journal would decide.`)));
  });
  const events = Object.entries(policies).flatMap(([name, { history }]) => history.map((event) => ({ ...event, name }))).toSorted((a, b) => b.time - a.time);
  const createEvent = (event) => h("div.row.count",
    h("div", Object.keys(policies).length > 1 && `Policy ${event.name}: `, h("b", describeEvent(event)), `: ${event.reason}`),
    h("small", formatRelativeTime(event.time, time)));
  return [
    fileNote,
    rows.length ? rows : !fileNote && createNote("None has been trained yet."),
    models.length > shown.length && createNote(createProse(`\`juggler models list\` has ${models.length - shown.length} more.`)),
    events.length > 0 && [h("h3", "Latest changes"), events.slice(0, 5).map(createEvent)],
  ];
}

function renderLearning({ error, journal, retraining, time }, policy) {
  if (error) return createNote(REDIS_UNAVAILABLE);
  const { running, next } = retraining;
  const last = policy?.last_retraining;
  const outcomes = Object.entries(journal.outcomes).filter(([, count]) => count).map(([name, count]) => `${formatInteger(count)} ${formatName(name)}`);
  return [
    createFact("Journal", `${formatSearches(journal.searches)}, ${formatInteger(journal.waiting)} waiting`,
      `${formatNumber(Math.round(journal.bytes / 1e5) / 10)} of ${formatNumber(journal.cap / 1e6)} MB; samples ${formatRoundedPercent(journal.share)} of searches`,
      journal.read_until && (time - journal.read_until < 5 ? "up to date with Kafka" : `${formatDuration(time - journal.read_until)} behind Kafka`)),
    createFact("Outcomes", outcomes.join(", ") || "none yet"),
    createFact("Retraining", running ? `${running.stage}, ${formatRoundedPercent(running.share)}` : next === null ? "on request" : next > time ? `next ${formatRelativeTime(next, time)}` : "due"),
    last && createFact("Last run", [createBadge(last.status === "waiting" ? "passed, waiting" : last.status, STATE_STYLES[last.status]), ` ${formatRelativeTime(last.finished, time)}, took ${formatDuration(last.seconds)}`],
      last.status !== "promoted" && createProse(last.reason)),
    policy?.pinned && createFact("Promotion", "pinned"),
    policy?.held && createFact("Promotion", "in cooldown after a rollback"),
  ];
}

function renderExploration({ exploration }, policy) {
  return [
    policy?.position_bias && createFact("Bias", policy.position_bias),
    exploration && createFact("Exploration", exploration.description, exploration.cost),
  ];
}

function renderInput({ input, summary }) {
  const driftStyle = summary.problems.some(({ code }) => code === "drift") ? "span.worse" : "span";
  const { catalog, user_history: history, drift } = input;
  const fields = Object.entries(drift?.fields ?? {}).map(([field, fraction]) => `${field} in ${formatRoundedPercent(fraction)}`);
  return [
    drift && createFact("Drift", drift.fraction ? h(driftStyle, `${formatRoundedPercent(drift.fraction)} of recent searches got default weights`) : "none in recent searches", fields.join(", ")),
    catalog && createFact("Catalog", [formatCount(catalog.item_count, "item"), " ", !catalog.caught_up && createBadge("loading", "unclear")],
      catalog.lookup_count > 0 && `${formatInteger(catalog.miss_count)} of ${formatCount(catalog.lookup_count, "lookup")} missed`),
    history && createFact("History", formatCount(history.user_count, "user")),
  ];
}

function renderTotals({ totals, error, time }) {
  if (totals.since === null) return null;
  const deadLetters = Object.entries(totals.dead_letters);
  const repairs = totals.repairs.map(({ kind, field, count }) => [`${field}: ${kind}`, count]);
  const counters = Object.entries(totals.counters).map(([name, count]) => [formatName(name), count]);
  return [
    createNote(`${error ? "This worker" : "All workers, past and present"}, over the last ${formatDuration(time - totals.since)}.`),
    h("h3", "Dead letters", totals.last_dead_letter_at && `, the last ${formatRelativeTime(totals.last_dead_letter_at, time)}`),
    deadLetters.length ? createCountRows(deadLetters) : createNote("None."),
    repairs.length > 0 && [h("h3", "Repaired values"), createCountRows(repairs)],
    counters.length > 0 && [h("h3", "Other counts"), createCountRows(counters)],
  ];
}

function renderWeights({ traffic, worker }, policy) {
  const usage = policy?.weights ?? worker.weights;
  const [hasModel, subject] = policy ? [policy.model_name, policy.serving] : [worker.model, "the model"];
  if (traffic === "off" || traffic === "shadow") return createNote("None: searches are returned in arrival order.");
  if (!hasModel) {
    const defaults = Object.entries(usage.at(-1)?.weights ?? {});
    return [createNote("Default weights rank every search."), createCountRows(defaults, formatWeight)];
  }
  const candidates = usage.slice(0, -1).filter((candidate) => candidate.searches).toSorted((a, b) => b.searches - a.searches);
  if (!candidates.length) return createNote(`${capitalize(subject)} has not ranked a search yet.`);
  return [
    createNote(`${capitalize(subject)} has used ${formatCount(candidates.length, "candidate")}. Width is how often, height the weight, and the figure its mean.`),
    Object.keys(candidates[0].weights).map((term) => createWeightRow(term, candidates)),
  ];
}

function renderWorkers({ workers, silent_workers, time }) {
  return workers.map((worker) => {
    const [state, style] = silent_workers.includes(worker.id) ? [`silent for ${formatDuration(time - worker.time)}`, "unclear"]
      : !worker.ready ? ["not ready", "unclear"] : worker.healthy ? ["ready", "better"] : ["stalled", "worse"];
    return h("div.row.count", h("div", worker.id, h("small", `role ${worker.role}, started ${formatRelativeTime(worker.started, time)}`)), createBadge(state, style));
  });
}

const SECTIONS = {
  definition: ({ worker }) => worker.definition,
  clock: ({ time }) => `as of ${new Date(1000 * time).toISOString().slice(11, 19)} UTC`,
  banner: ({ summary }) => summary.banner && h("p.banner", summary.banner),
  health: renderHealth,
  serving: renderServing,
  "next-step": ({ summary }) => createProse(summary.next_step),
  tiles: renderTiles,
  lift: renderLift,
  series: renderSeries,
  experiment: renderExperiment,
  models: renderModels,
  learning: renderLearning,
  exploration: renderExploration,
  input: renderInput,
  totals: renderTotals,
  weights: renderWeights,
  workers: renderWorkers,
};

let latestStatus;
let receivedAt;

function renderPage() {
  if (!latestStatus) return;
  const policies = latestStatus.policies ?? {};
  const names = Object.keys(policies).toSorted((a, b) => (b === latestStatus.worker.policy) - (a === latestStatus.worker.policy));
  const policy = policies[updateSelect("policy", names.map((name) => [name, `policy ${name}`]))];
  for (const [id, render] of Object.entries(SECTIONS)) updateElement(id, render(latestStatus, policy));
}

/** Fetch the status, and return why that failed, if it did. */
async function fetchStatus() {
  // Built from the origin, since a browser refuses a URL with credentials. A proxy's prefix may lack the last slash.
  const url = `${location.origin}${location.pathname.replace(/\/?$/, "/")}status`;
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MILLISECONDS) });
    const body = await response.json();
    if (!response.ok) return body.error ?? `The worker answers with status ${response.status}.`;
    [latestStatus, receivedAt] = [body, performance.now()];
    return null;
  } catch {
    return "The worker does not answer.";
  }
}

async function pollStatus() {
  const failure = document.hidden && latestStatus ? undefined : await fetchStatus();
  setTimeout(pollStatus, POLL_MILLISECONDS);
  if (failure === undefined) return;
  const age = latestStatus ? ` The figures below are ${formatDuration((performance.now() - receivedAt) / 1000)} old.` : "";
  document.body.classList.toggle("disconnected", Boolean(failure));
  updateElement("connection", failure && h("p.banner", failure + age));
  if (!failure) renderPage();
}

document.addEventListener("change", renderPage);
pollStatus();
