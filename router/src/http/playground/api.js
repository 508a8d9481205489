// Calls the server.

import { keptInTab } from "./page.js";

export const ROOT = location.origin + location.pathname.replace(/\/+ui\/*$/, "");

// Over HTTP/1 a browser opens six connections to a host, and silently queues the rest. We queue streams ourselves, so
// that one connection is left for the status and no wait is counted as the server's.
const multiplexed = /^h[23]/.test(performance.getEntriesByType("navigation")[0]?.nextHopProtocol);
export const MAX_STREAMS = multiplexed ? 64 : 5;

const CHAT = "/v1/chat/completions";
const STATUS_TIMEOUT_MS = 15_000;

let key = keptInTab.get("key");

export const hasKey = () => Boolean(key);

export function setKey(value) {
  key = value;
  keptInTab.set("key", value);
}

/** An answer that is an error. Any other exception means that the connection failed. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** `/v1` wraps the message in an object. */
const messageOf = (body) => body?.error?.message ?? body?.error;

async function send(path, { headers = {}, ...options }) {
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(ROOT + path, { cache: "no-store", headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(messageOf(body) ?? `The server answered ${response.status} ${response.statusText}`, response.status);
}

const get = (path) => send(path, { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });

export const info = async () => (await get("/info")).json();

/** Asks in turn, to use one connection. */
export async function status() {
  await get("/health");
  const { adapters } = await (await get("/adapters")).json();
  const lines = (await (await get("/metrics")).text()).matchAll(/^lorax_(\S+) (\S+)$/gm);
  return { adapters, metrics: new Map([...lines].map(([, name, value]) => [name, Number(value)])) };
}

/**
 * A body with `messages` is a chat, and any other is a prompt to continue.
 * Yields `{ text, reasoning, ending }` for each token. Only the last has an `ending`.
 */
export async function* generate(body, signal) {
  if (body.messages) {
    for await (const { choices } of events(CHAT, { ...body, stream: true }, signal)) {
      const [{ delta, finish_reason: ending }] = choices;
      yield { text: delta.content, reasoning: delta.reasoning, ending };
    }
  } else {
    for await (const { token, details } of events("/generate_stream", body, signal)) {
      yield { text: token.special ? "" : token.text, ending: details?.finish_reason };
    }
  }
}

async function* events(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await send(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Refusal(messageOf(event), response.status);
      yield event;
    }
  }
}

/** The key is left as a variable, since commands get pasted into chats. */
export function curl(body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const headers = `-H 'Content-Type: application/json'${key ? ' -H "Authorization: Bearer $API_KEY"' : ""}`;
  return `curl ${quoted(ROOT + (body.messages ? CHAT : "/generate"))} ${headers} -d ${quoted(JSON.stringify(body))}`;
}
