// Joins the parts: the form, the columns, the status that is polled, the key and the theme.

import { AdapterList } from "./adapters.js";
import * as api from "./api.js";
import { Column } from "./column.js";
import { BASE, arrange, find, kept, write } from "./page.js";
import { showPool } from "./pool.js";

const POLL_MS = { running: 300, idle: 2000 };
const FIRST_ADAPTERS = 3; // beside the base, on a first visit
const RUN_KEYS = /Mac|iP/.test(navigator.platform) ? "⌘ ↵" : "Ctrl ↵";

const form = find("#ask");
const fields = form.elements;
const keyDialog = find("#key-dialog");
const list = new AdapterList(choose);
const columns = new Map(); // by adapter id

let info = null; // null while the server is out of reach, since it may come back as another
let modelId = null;
let currentRun = null;
let wake = () => {};

// Columns

function choose(id, wanted) {
  if (!wanted) {
    columns.get(id)?.stop();
    columns.delete(id);
  } else if (!columns.has(id)) {
    const onRemove = () => {
      choose(id, false);
      fields.prompt.focus();
    };
    columns.set(id, new Column(id, { modelId, request: () => request(id), onRemove }));
  }
  const chosen = [...columns.keys()].sort((a, b) => (b === BASE) - (a === BASE));
  arrange(find("#columns"), chosen.map((id) => columns.get(id).element));
  find("#no-columns").hidden = chosen.length > 0;
  list.show({ chosen });
  if (modelId) kept.set(`columns.${modelId}`, chosen);
}

const isChat = () => fields.chat.checked && !fields.chat.disabled;

function request(id, seed = fields.seed.valueAsNumber) {
  const [prompt, tokens, temperature] = [fields.prompt.value, fields.tokens.valueAsNumber, fields.temperature.valueAsNumber];
  if (isChat()) {
    const messages = columns.get(id).messages(prompt);
    return { model: id, messages, max_tokens: tokens, temperature, ...(temperature > 0 && { seed }) };
  }
  const parameters = { adapter_id: id, max_new_tokens: tokens, details: true };
  if (temperature > 0) Object.assign(parameters, { do_sample: true, temperature, seed });
  return { inputs: prompt, parameters };
}

async function run() {
  if (!isChat()) forget();
  // One seed for all, so that answers differ only by their adapters.
  const seed = fields.seed.value ? fields.seed.valueAsNumber : Math.floor(Math.random() * 2 ** 32);
  const queue = [...columns.values()].map((column) => column.prepare(request(column.id, seed)));
  let failures = 0;
  const work = async () => {
    while (queue.length) {
      const stream = queue.shift();
      if (await stream()) failures++;
    }
  };
  const thisRun = (currentRun = Promise.all(Array.from({ length: api.MAX_STREAMS }, work)));
  showRunning("Running");
  await thisRun;
  if (currentRun !== thisRun) return;
  currentRun = null;
  showRunning(failures ? `Finished; ${failures} failed` : "Finished");
}

function stop() {
  for (const column of columns.values()) column.stop();
}

function forget() {
  for (const column of columns.values()) column.forget();
}

function showRunning(announcement) {
  write(find("#run span"), currentRun ? "Stop" : "Run");
  write(find("#run kbd"), currentRun ? "Esc" : RUN_KEYS);
  find("#run").setAttribute("aria-keyshortcuts", currentRun ? "Escape" : "Control+Enter Meta+Enter");
  find("#run").classList.toggle("stop", Boolean(currentRun));
  write(find("#announcement"), announcement);
  wake();
}

function showChatControls() {
  for (const button of [find("#reply"), find("#new-chat")]) button.hidden = !isChat();
}

// Status

async function refresh() {
  info ??= await api.info();
  const { adapters, metrics } = await api.status();
  if (info.model_id !== modelId) openModel(adapters);
  write(find("#device"), `${info.device_name} · ${info.model_dtype.replace("torch.", "")}`);
  fields.chat.disabled = !info.has_chat_template;
  find("#chat-label").title = info.has_chat_template ? "Send the prompt as a user's message" : "The model has none";
  showChatControls();
  list.show({ adapters, weightBytes: info.weight_bytes });
  showPool(info, adapters, metrics);
}

function openModel(adapters) {
  const usable = adapters.filter(({ merged }) => !merged).map(({ id }) => id);
  const chosen = kept.get(`columns.${info.model_id}`) ?? [BASE, ...usable.slice(0, FIRST_ADAPTERS)];
  modelId = null;
  for (const id of columns.keys()) choose(id, false);
  modelId = info.model_id;
  write(find("#model"), modelId);
  for (const id of chosen.length ? chosen : [BASE]) choose(id, true);
}

function showHealth(state, text) {
  find("#health").dataset.state = state;
  write(find("#health"), text);
}

async function poll() {
  for (;;) {
    let paused = document.hidden;
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      await refresh();
      showHealth("ready", "Ready");
      keyDialog.close();
      find("#enter-key").hidden = true;
    } catch (error) {
      info = null;
      if (error.status === 401) {
        showHealth("down", "Needs an API key");
        askForKey();
        paused = true;
      } else {
        showHealth("down", error instanceof api.Refusal ? error.message : "The server cannot be reached");
      }
    }
    if (!paused) setTimeout(wake, currentRun ? POLL_MS.running : POLL_MS.idle);
    await woken;
  }
}

function askForKey() {
  find("#enter-key").hidden = false;
  find("#key-error").hidden = !api.hasKey();
  if (!keyDialog.open) keyDialog.showModal();
  find("#key").select();
}

// Theme

const THEMES = ["auto", "light", "dark"];

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  write(find("#theme"), `Theme: ${theme}`);
  kept.set("theme", theme);
}

// Start

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.submitter === find("#reply")) for (const column of columns.values()) column.keepTurn();
  run();
});
find("#new-chat").addEventListener("click", () => {
  forget();
  fields.prompt.select();
});
find("#run").addEventListener("click", (event) => {
  if (!currentRun) return;
  event.preventDefault();
  stop();
});
document.addEventListener("keydown", (event) => {
  if (keyDialog.open || event.isComposing) return;
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit(event.shiftKey && isChat() ? find("#reply") : null);
  }
});

const inputs = [...fields].filter(({ name }) => name);
const valueOf = (input) => (input.type === "checkbox" ? "checked" : "value");
const saved = kept.get("form") ?? {};
for (const input of inputs) input[valueOf(input)] = saved[input.name] ?? input[valueOf(input)];
form.addEventListener("input", () => {
  showChatControls();
  kept.set("form", Object.fromEntries(inputs.map((input) => [input.name, input[valueOf(input)]])));
});

find("form", keyDialog).addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(find("#key").value.trim());
  find("#key-error").hidden = true;
  wake();
});
find("#enter-key").addEventListener("click", askForKey);

find("#theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});
document.addEventListener("visibilitychange", () => wake());

find("#docs").href = `${api.ROOT}/docs`;
setTheme(kept.get("theme") ?? "auto");
showRunning("");
poll();
