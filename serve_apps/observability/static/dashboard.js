const POLL_MS = 500;
const POLL_TIMEOUT_MS = 8000;
const HISTORY_MS = 5000;
const GONE_MS = 5000;
const MODELS_SHOWN = 50;
const ANSWER_TOKENS = 512;
const HUES = 8;
const NO_ANSWER = "Roost did not answer.";

const $ = (id) => document.getElementById(id);
const keys = { api: sessionStorage.getItem("roost-api-key") ?? "", admin: "" };
const hues = new Map();
const operating = new Set();
const instanceRows = [];
let latest = null;

// Talking to Roost

class Refused extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

async function call(path, { body, signal, admin = "" } = {}) {
  // A header holds bytes, and Roost reads them as UTF-8.
  const bytes = (key) => String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json" };
  if (keys.api) headers.Authorization = `Bearer ${bytes(keys.api)}`;
  if (admin) headers["x-api-key"] = bytes(admin);
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (!response.ok) throw new Refused((await response.json()).error);
  return response;
}

const explain = (error) => (error instanceof Refused ? error.message : NO_ANSWER);

/** Resolves to the key that was typed, or to "" if none was. */
function askForKey(title, reason, { optional }) {
  const dialog = $("key-dialog");
  $("key-dialog-title").textContent = title;
  $("key-dialog-reason").textContent = reason;
  $("key-dialog-cancel").hidden = !optional;
  $("key").value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    const closed = () => resolve(dialog.returnValue ? $("key").value.trim() : "");
    dialog.addEventListener("close", closed, { once: true });
  });
}

/** Calls a route that may need the admin key, and asks for it until it is right or the user cancels. */
async function callAsAdmin(path, body) {
  for (;;) {
    try {
      return await call(path, { body, admin: keys.admin });
    } catch (error) {
      if (error.code !== "forbidden") throw error;
      const reason = keys.admin ? "That key was not accepted." : error.message;
      keys.admin = await askForKey("Admin key", reason, { optional: true });
      if (!keys.admin) throw error;
    }
  }
}

const get = async (path) => (await call(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) })).json();

async function poll() {
  try {
    latest = await get("roost/overview");
    showConnection("live", "");
  } catch (error) {
    if (error.code === "invalid_api_key") {
      const reason = keys.api ? "That key was not accepted." : "This Roost needs an API key.";
      keys.api = await askForKey("API key", reason, { optional: false });
      sessionStorage.setItem("roost-api-key", keys.api);
      return poll();
    }
    const state = error.code === "controller_unavailable" ? "no controller" : "away";
    showConnection(state, error instanceof Refused ? error.message : "Roost does not answer.");
  }
  if (latest) draw();
}

/** `target` names a model, and may name one of its instances. */
async function operate(action, target) {
  operating.add(operation(action, target));
  showRefusal("");
  draw();
  try {
    await callAsAdmin(`roost/${action}`, target);
  } catch (error) {
    showRefusal(`Could not ${action} ${target.model}. ${explain(error)}`);
  }
  operating.delete(operation(action, target));
}

const operation = (action, { model, instance }) => JSON.stringify([action, model, instance]);

async function showLog(model) {
  let [logs, unanswered] = [[], []];
  try {
    const response = await callAsAdmin(`roost/logs?${new URLSearchParams({ model })}`);
    ({ logs, unanswered } = await response.json());
  } catch (error) {
    $("log").close();
    return showRefusal(`Could not read the log of ${model}. ${explain(error)}`);
  }
  $("log-title").textContent = `The log of ${model}`;
  $("log-note").textContent = unanswered.length ? `No answer from ${unanswered.join(", ")}.` : "";
  $("log-refresh").onclick = () => showLog(model);
  const drawLog = (row, { node, instance, modified, text }) =>
    fill(row, { text, heading: facts(node, instance, new Date(modified * 1000).toLocaleString()) });
  sync($("logs"), logs, byPosition, drawLog);
  if (!$("log").open) $("log").showModal();
  $("logs").scrollTop = $("logs").scrollHeight;
}

// Drawing. Rows are updated in place, so that focus, selections and clicks survive a refresh.

/** Gives `parent` one row for each item, reusing rows by key and cloning new ones from a template. */
function sync(parent, items, keyOf, update, template = parent.id) {
  const old = new Map([...parent.children].map((row) => [row.dataset.key, row]));
  const rows = items.map((item, index) => {
    const key = String(keyOf(item, index));
    const row = old.get(key) ?? $(`${template}-row`).content.firstElementChild.cloneNode(true);
    old.delete(key);
    row.dataset.key = key;
    update(row, item);
    return row;
  });
  for (const row of old.values()) row.remove();
  let next = parent.firstElementChild;
  for (const row of rows) {
    if (row === next) next = next.nextElementSibling;
    else parent.insertBefore(row, next);
  }
}

function fill(row, values) {
  for (const [field, value] of Object.entries(values)) {
    const cell = row.querySelector(`[data-field="${field}"]`);
    const text = String(value ?? "");
    if (cell.textContent !== text) cell.textContent = text;
    if (field === "state") cell.dataset.state = text;
    if (cell.classList.contains("line")) cell.title = text;
  }
}

/** A model keeps its hue while it is resident, and a new one takes the least used one. */
function assignHues(names) {
  for (const name of hues.keys()) if (!names.includes(name)) hues.delete(name);
  for (const name of names) {
    if (hues.has(name)) continue;
    const uses = Array(HUES).fill(0);
    for (const hue of hues.values()) uses[hue] += 1;
    hues.set(name, uses.indexOf(Math.min(...uses)));
  }
}

function paint(element, kind, name) {
  element.dataset.kind = kind;
  element.style.setProperty("--hue", `var(--hue-${hues.get(name) ?? 0})`);
}

const byPosition = (_, index) => index;
const facts = (...parts) => parts.filter(Boolean).join(" · ");
const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);

function showConnection(state, outage) {
  if (state !== "away" && $("connection").dataset.state === "away") {
    if ($("refusal").firstChild.textContent.endsWith(NO_ANSWER)) showRefusal("");
    if ($("failure").textContent === NO_ANSWER) $("failure").textContent = "";
  }
  $("connection").textContent = $("connection").dataset.state = state;
  if ($("outage").textContent !== outage) $("outage").textContent = outage;
  document.querySelector("main").classList.toggle("stale", Boolean(outage));
}

function showRefusal(text) {
  $("refusal").firstChild.textContent = text;
  $("refusal").hidden = !text;
}

/**
 * Keeps each instance in the same row, so that its Unload button does not move. The row of one that
 * has ended is marked as gone, and is reused or removed only after GONE_MS, when not hovered over.
 */
function placeInstances(instances) {
  const now = performance.now();
  const unplaced = new Map(instances.map((each) => [`${each.node} ${each.id}`, each]));
  for (const row of instanceRows) {
    if (!row.gone) row.shownAt = now;
    row.instance = unplaced.get(row.key) ?? row.instance;
    row.gone = !unplaced.delete(row.key);
  }
  const hovered = matchMedia("(hover: hover)").matches && $("instances").matches(":hover");
  const isFree = (row) => row.gone && !hovered && now - row.shownAt > GONE_MS;
  for (const [key, instance] of unplaced) {
    const free = instanceRows.findIndex(isFree);
    instanceRows[free < 0 ? instanceRows.length : free] = { key, instance, shownAt: now, gone: false };
  }
  while (instanceRows.length && isFree(instanceRows.at(-1))) instanceRows.pop();
}

function draw() {
  const { bars, instances, queue, models, problems, decisions } = latest;
  assignHues(instances.map((instance) => instance.model));
  fill($("tiles"), {
    ready: models.filter((model) => model.state === "ready").length,
    parked: models.filter((model) => model.state === "parked").length,
    running: sum(instances.filter((instance) => instance.state !== "paused"), "running"),
    waiting: sum(instances, "waiting") + sum(queue, "requests"),
  });
  sync($("bars"), bars, byPosition, drawBar);
  placeInstances(instances);
  sync($("instances"), instanceRows, (row) => row.key, drawInstance);
  sync($("queue"), queue, (entry) => entry.model, (row, { model, count, reason }) =>
    fill(row, { model, count, reason }),
  );
  sync($("problems"), problems, byPosition, fill);
  $("problems-card").hidden = !problems.length;
  sync($("decisions"), decisions, byPosition, (row, { age, message }) => fill(row, { age, message }));
  drawChoices(models);
  const wanted = $("filter").value.trim().toLowerCase();
  const isWanted = (name) => name.toLowerCase().includes(wanted);
  const matching = models.filter((model) => [model.name, ...model.aliases].some(isWanted));
  const hidden = matching.length - MODELS_SHOWN;
  sync($("models"), matching.slice(0, MODELS_SHOWN), (model) => model.name, drawModel);
  $("more").textContent = hidden > 0 ? `${hidden} more. Filter to find them.` : "";
}

/** The selected model stays listed even if it fails, so that the selection never changes by itself. */
function drawChoices(models) {
  const offered = ({ name, task, problem }) =>
    (task === "generate" && !problem) || name === $("choice").value;
  sync($("choice"), models.filter(offered), (model) => model.name, (option, { name }) => {
    if (option.value !== name) option.value = option.textContent = name;
  });
}

function drawBar(row, { node, device, summary, segments, bytes }) {
  fill(row, { node, device, summary });
  const keyOf = ({ kind, name }, index) =>
    `${kind} ${name} ${segments.slice(0, index).filter((other) => other.name === name).length}`;
  const drawSegment = (block, segment) => {
    paint(block, segment.kind, segment.name);
    block.hidden = !segment.bytes;
    block.style.flexGrow = (1000 * segment.bytes) / bytes;
    block.title = `${segment.name}: ${segment.size}`;
    fill(block, { label: segment.kind === "model" ? segment.name : "" });
  };
  const drawLegend = (item, { kind, name, size }) => {
    paint(item.querySelector("i"), kind, name);
    fill(item, { name, size: kind === "parked" ? `parked, ${size}` : size });
  };
  sync(row.querySelector(".bar"), segments, keyOf, drawSegment, "segment");
  sync(row.querySelector(".legend"), segments, keyOf, drawLegend, "legend");
}

function drawInstance(row, { instance, gone }) {
  const { id, model, state, doing, progress, pinned } = instance;
  const context = `context ${instance.context.toLocaleString("en")}`;
  const pool = instance.pool > instance.context && `pool ${instance.pool.toLocaleString("en")}`;
  const offloaded = instance.offloaded && "offloaded";
  const about = facts(instance.node, instance.memory, instance.engine, context, pool, offloaded);
  row.classList.toggle("gone", gone);
  paint(row.querySelector("i"), gone ? "gone" : state === "parked" ? "parked" : "model", model);
  fill(row, gone ? { state: "gone", doing: "", facts: "" } : { model, state, doing, facts: about });
  const meter = row.querySelector("progress");
  meter.hidden = gone || progress === null;
  meter.value = progress ?? 0;
  const disabled = gone || pinned || state === "stopping";
  drawAction(row, "unload", { model, instance: id }, disabled, `${model} on ${instance.node}`);
}

function drawModel(row, model) {
  const { name, state, problem, pinned, priority, aliases, requests_per_minute: rate } = model;
  const demand = rate >= 0.05 && `${rate.toFixed(1)} requests/min`;
  const also = aliases.length && `also ${aliases.join(", ")}`;
  const about = facts(model.task, pinned && "pinned", priority && `priority ${priority}`, also, demand);
  fill(row, { name, state, facts: problem ?? about });
  row.querySelector(".facts").classList.toggle("bad", Boolean(problem));
  drawAction(row, "load", { model: name }, state === "ready", name);
  drawAction(row, "unload", { model: name }, pinned || state === "unloaded", name);
  const log = row.querySelector(".log");
  log.ariaLabel = `Log of ${name}`;
  log.onclick = () => showLog(name);
}

function drawAction(row, action, target, disabled, subject) {
  const button = row.querySelector(`.${action}`);
  button.disabled = disabled || operating.has(operation(action, target));
  button.ariaLabel = `${button.textContent} ${subject}`;
  button.onclick = () => operate(action, target);
}

/** `steps` holds each step's start and height, both from 0 to 1. */
function drawPlot(row, { title, summary, top, since, steps }) {
  fill(row, { title, summary, top, since });
  row.querySelector("svg").ariaLabel = `${title}: ${summary}`;
  const outline = steps.map(([x, y], index) => `${index ? `H${x}` : `M${x} 1`}V${1 - y}`).join("");
  row.querySelector("path").setAttribute("d", outline && `${outline}H1V1`);
}

async function plot() {
  // Errors are ignored here, because `poll` meets and shows the same ones.
  const history = await get("roost/history").catch(() => null);
  if (history) sync($("plots"), history.plots, (each) => each.title, drawPlot);
}

// Trying a prompt

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let piece = await read(); !piece.done; piece = await read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: [DONE]")) return;
      if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
    }
  }
  throw new Refused({ message: "The answer was cut short: the connection ended before it did." });
}

async function tryPrompt(event) {
  event.preventDefault();
  if ($("send").disabled) return;
  const stopper = new AbortController();
  const began = performance.now();
  const body = {
    model: $("choice").value,
    messages: [{ role: "user", content: $("prompt").value }],
    max_tokens: ANSWER_TOKENS,
    stream: true,
    stream_options: { include_usage: true },
  };
  for (const id of ["thought", "answer", "failure"]) $(id).textContent = "";
  $("timing").textContent = "Waiting for the first token…";
  $("stop").onclick = () => stopper.abort();
  [$("send").disabled, $("stop").disabled] = [true, false];
  let [first, length, ending, firstAt] = ["", "", "", 0];
  try {
    const response = await call("v1/chat/completions", { body, signal: stopper.signal });
    for await (const { error, choices, usage } of events(response)) {
      if (error) throw new Refused(error);
      firstAt ||= performance.now();
      first = $("timing").textContent = `first token after ${((firstAt - began) / 1000).toFixed(2)} s`;
      const { delta = {}, finish_reason: finish } = choices[0] ?? {};
      const thought = delta.reasoning_content ?? delta.reasoning;
      if (thought) $("thought").append(thought);
      if (delta.content) $("answer").append(delta.content);
      $("reply").scrollTop = $("reply").scrollHeight;
      if (finish === "length") ending = "cut off at the limit";
      if (usage) {
        const seconds = (performance.now() - firstAt) / 1000;
        length = `${usage.completion_tokens} tokens in ${seconds.toFixed(1)} s`;
      }
    }
  } catch (error) {
    if (stopper.signal.aborted) ending = "stopped";
    else $("failure").textContent = explain(error);
  }
  $("timing").textContent = facts(first, length, ending);
  [$("send").disabled, $("stop").disabled] = [false, true];
}

$("try").onsubmit = tryPrompt;
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("try").requestSubmit();
};
$("filter").oninput = () => latest && draw();
$("refusal").lastChild.onclick = () => showRefusal("");

async function repeat(work, pauseMs) {
  for (;;) {
    if (!document.hidden) await work();
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
  }
}

await poll();
repeat(poll, POLL_MS);
repeat(plot, HISTORY_MS);
