// One model's side of the conversation, with the timings of its last answer.

import * as api from "./api.js";
import { BASE, find, fromTemplate, paint, shortName, write } from "./page.js";

const INVITATION = "Run a prompt to see its answer";
const CUT = "Cut at the token limit";

export class Column {
  #controller = new AbortController();
  #history = []; // the messages before the last question
  #question = null; // the last one, in a chat

  /** `request` gives the body that the form now stands for. */
  constructor(id, { modelId, request, onRemove }) {
    this.id = id;
    this.element = fromTemplate("column-template");
    this.element.setAttribute("aria-label", shortName(id));
    paint(this.element, id);
    this.#write({ name: shortName(id), id: id === BASE ? modelId : id, note: INVITATION });
    this.#part("id").title = this.#part("id").textContent;
    this.#part("remove").setAttribute("aria-label", `Remove ${shortName(id)}`);
    this.#part("remove").addEventListener("click", onRemove);
    this.#part("copy").addEventListener("click", () => this.#copy(api.curl(request())));
  }

  /** Clears the last answer, and gives the function that streams the next. That one says whether it failed. */
  prepare(body) {
    this.stop();
    const { signal } = (this.#controller = new AbortController());
    this.#question = body.messages?.at(-1).content ?? null;
    this.#part("thought").hidden = true;
    this.#write({ question: this.#history.length ? (this.#question ?? "") : "", reasoning: "", output: "", first: "–", rate: "–", count: "–" });
    this.#enter("queued", `Queued: the browser streams ${api.MAX_STREAMS} answers at a time`);
    this.#part("conversation").scrollTop = this.#part("conversation").scrollHeight;
    return async () => {
      try {
        signal.throwIfAborted();
        await this.#stream(body, signal);
        return false;
      } catch (error) {
        if (signal.aborted) return false;
        this.#enter("failed", "", error instanceof api.Refusal ? error.message : "The connection to the server failed");
        return true;
      }
    };
  }

  /** The conversation that leads up to this question. */
  messages(question) {
    return [...this.#history, { role: "user", content: question }];
  }

  /** Makes the last question and its answer, as far as it got, part of the conversation. */
  keepTurn() {
    this.stop();
    const [content, reasoning] = [this.#part("output").textContent, this.#part("reasoning").textContent];
    if (this.#question === null || !(content || reasoning)) return;
    this.#history = [...this.messages(this.#question), { role: "assistant", content, ...(reasoning && { reasoning }) }];
    const turn = fromTemplate("turn-template");
    write(find(".asked", turn), this.#question);
    write(find(".thought div", turn), reasoning);
    find(".thought", turn).hidden = !reasoning;
    write(find(".answered", turn), content);
    this.#part("history").append(turn);
    this.#question = null;
  }

  forget() {
    this.stop();
    this.#history = [];
    this.#question = null;
    this.#part("history").replaceChildren();
    this.#part("thought").hidden = true;
    this.#write({ question: "", reasoning: "", output: "", first: "–", rate: "–", count: "–" });
    this.#enter("idle", INVITATION);
  }

  stop() {
    this.#controller.abort();
    if (["queued", "waiting", "streaming"].includes(this.element.dataset.state)) this.#enter("stopped", "Stopped");
  }

  async #stream(body, signal) {
    this.#enter("waiting", "Waiting for the first token…");
    const sent = performance.now();
    let [count, first, ending] = [0, 0, null];
    for await (const token of api.generate(body, signal)) {
      signal.throwIfAborted(); // tokens that were already read must not reach the next answer
      const now = performance.now();
      if (++count === 1) {
        first = now;
        this.#enter("streaming");
        this.#write({ first: duration(now - sent) });
      } else if (now > first) {
        const rate = (1000 * (count - 1)) / (now - first);
        this.#write({ rate: rate.toFixed(rate < 100 ? 1 : 0) });
      }
      this.#write({ count: String(count) });
      this.#append(token);
      ending = token.ending;
    }
    signal.throwIfAborted();
    if (!ending) throw new Error("the stream ended early");
    this.#enter("done", ending === "length" ? CUT : this.#part("output").textContent ? "" : "The answer is empty");
  }

  /** Follows the end of the text, unless the reader has scrolled away from it. */
  #append({ text, reasoning }) {
    const [view, thought, output] = [this.#part("conversation"), this.#part("thought"), this.#part("output")];
    const following = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
    if (reasoning) {
      if (thought.hidden) Object.assign(thought, { hidden: false, open: true });
      this.#part("reasoning").append(reasoning);
    }
    if (text) {
      if (!output.textContent) thought.open = false; // the answer is what is compared
      output.append(text);
    }
    if (following) view.scrollTop = view.scrollHeight;
  }

  async #copy(text) {
    try {
      await navigator.clipboard.writeText(text);
      this.#write({ copy: "copied" });
      setTimeout(() => this.#write({ copy: "curl" }), 1500);
    } catch {
      window.prompt("Copy this command", text); // there is no clipboard over plain HTTP, except on localhost
    }
  }

  #enter(state, note = "", error = "") {
    this.element.dataset.state = state;
    this.#write({ note, error });
    this.#part("error").hidden = !error;
  }

  #write(texts) {
    for (const [part, text] of Object.entries(texts)) write(this.#part(part), text);
  }

  #part(name) {
    return find(`.${name}:not(.turn *)`, this.element);
  }
}

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
