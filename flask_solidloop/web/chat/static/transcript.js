// Shows a chat's messages and its state, and tells screen readers what is new.
import { submitOnEnter } from "./composer.js";
import { button, h, iconButton, reconcile } from "./dom.js";
import { renderPart } from "./parts.js";

const NEAR_THE_END = 80;

export const isLive = (chat) => ["queued", "running", "waiting"].includes(chat.status);
const awaitsCustomer = (part) => part.state === "approval-requested" || (part.state === "input-available" && !part.providerExecuted);

export class Transcript {
  #editing = null;
  #announced = null;

  /** `actions` has `reply(message, part)`, `edit(message)`, `regenerate()` and `showEarlier()`. */
  constructor(words, actions) {
    Object.assign(this, { words, actions });
    this.list = h("div", { class: "messages" });
    this.announcer = h("div", { class: "unseen", role: "status" });
    const properties = { class: "transcript", role: "region", "aria-label": words.conversation, tabindex: 0 };
    const element = (this.element = h("div", properties, this.list));
    // The lowest line stays in view when a phone's keyboard opens or the composer grows.
    let height = 0;
    new ResizeObserver(() => {
      if (element.clientHeight < height) element.scrollTop += height - element.clientHeight;
      height = element.clientHeight;
    }).observe(element);
  }

  show(chat, { scrollToEnd = false } = {}) {
    const { element, words } = this;
    const fromEnd = element.scrollHeight - element.scrollTop - element.clientHeight;
    const isExtended = chat.id === this.chat?.id && chat.before !== this.chat.before;
    if (chat.id !== this.chat?.id) this.#announced = this.#editing = null;
    this.chat = chat;

    const items = chat.messages.flatMap((message) => this.#itemsOf(message));
    if (chat.before !== null) items.unshift(["earlier", 0, () => button(words.earlier, this.actions.showEarlier, "plain-button earlier")]);
    if (!chat.status) items.push(["welcome", 0, () => h("p", { class: "welcome" }, words.welcome)]);
    const notice = this.#notice();
    if (notice) items.push(["notice", notice.state, notice.build]);
    reconcile(this.list, items);

    if (scrollToEnd || fromEnd < NEAR_THE_END) element.scrollTop = element.scrollHeight;
    else if (isExtended) element.scrollTop = element.scrollHeight - element.clientHeight - fromEnd;
    this.#announce(notice);
  }

  /** Each part is an item, so that a form outlasts the text that streams beside it. */
  #itemsOf(message) {
    const { words, chat } = this;
    const speaker = [`${message.id} by`, 0, () => h("h3", { class: "unseen" }, words[message.role === "user" ? "you" : "assistant"])];
    if (message.role === "user") {
      const state = [message.parts, this.#editing === message.id, chat.isClosed];
      return [speaker, [message.id, state, () => (state[1] ? this.#editor(message) : this.#bubble(message))]];
    }
    const sources = message.parts.filter((part) => part.type.startsWith("source-"));
    const parts = message.parts.filter((part) => part.type !== "step-start" && !sources.includes(part));
    if (sources.length) parts.push({ type: "sources", sources });
    const reply = (part) => this.actions.reply(message, part);
    const item = (part, index) => [`${message.id} ${index}`, part, () => h("div", { class: "assistant" }, renderPart(part, words, reply))];
    return [speaker, ...parts.map(item)];
  }

  #bubble(message) {
    const edit = !this.chat.isClosed && !message.metadata?.isReadOnly && iconButton("edit", this.words.edit, () => this.#setEditing(message.id, message.id));
    return h("div", { class: "user" }, edit, h("div", { class: "bubble" }, message.parts.map((part) => renderPart(part, this.words))));
  }

  #editor(message) {
    const { words } = this;
    const close = () => this.#setEditing(null, message.id);
    const onkeydown = (event) => (event.key === "Escape" ? close() : submitOnEnter(event));
    const text = h("textarea", { dir: "auto", "aria-label": words.edit, onkeydown });
    text.value = message.parts.find((part) => part.type === "text")?.text ?? "";
    const onsubmit = async (event) => {
      event.preventDefault();
      const parts = [...message.parts.filter((part) => part.type === "file"), { type: "text", text: text.value }];
      if (await this.actions.edit({ ...message, parts })) close();
    };
    const buttons = h("div", { class: "row" }, h("button", { class: "primary" }, words.send), button(words.cancel, close));
    return h("form", { class: "card editor", onsubmit }, text, buttons);
  }

  #setEditing(id, focusedId) {
    this.#editing = id;
    this.show(this.chat);
    [...this.list.children].find((child) => child.dataset.key === focusedId)?.querySelector("textarea, button")?.focus();
  }

  /** What stands under the last message: its `text` if it is to be read out, a `state` and how to `build` it. */
  #notice() {
    const { words, chat } = this;
    const last = chat.messages.at(-1);
    const note = (text, kind, ...more) => ({ text, state: [text, chat.authorizationUrl], build: () => h("div", { class: `notice ${kind}` }, h("span", {}, text), more) });
    const canRetry = chat.messages.some((message) => message.role === "user");
    const retry = canRetry && button(words.try_again, this.actions.regenerate);
    if (chat.isClosed) return note(words.closed, "");
    if (chat.status === "failed") return note(words.failed, "error", retry);
    if (chat.status === "stopped") return note(words.stopped, "", retry);
    if (chat.status === "completed") {
      // A refusal follows no message, since the refused one is not shown.
      return chat.messages.slice(-2).some((message) => message.role === "user") && { state: "again", build: () => iconButton("again", words.regenerate, this.actions.regenerate, "again") };
    }
    if (chat.authorizationUrl) {
      const text = words.needs_account.split("{server}").join(chat.authorizationServer);
      return note(text, "", h("a", { class: "primary", href: chat.authorizationUrl, target: "_blank" }, words.connect));
    }
    if (!chat.status || (chat.status === "waiting" && chat.messages.slice(-3).some((each) => each.parts.some(awaitsCustomer)))) return null;
    if (chat.status === "paused" || ["approval", "decision", "authorization"].includes(chat.waitingFor)) return note(words.waiting_for_staff, "");
    if (["result", "limit", "provider", "schedule"].includes(chat.waitingFor)) return note(words.delayed, "");
    if (last?.parts.at(-1)?.state === "streaming") return null;
    const report = chat.progress.at(-1);
    const bar = report?.total > 0 && h("progress", { value: report.done ?? 0, max: report.total, "aria-label": report.message });
    return { ...note(report?.message || words.working, "working", bar), state: ["working", report] };
  }

  /** An answer is read out once it is whole, and nothing that was there when the chat was opened. */
  #announce(notice) {
    const parts = this.chat.messages.filter((message) => message.role === "assistant").slice(-1).flatMap((message) => message.parts.map((part) => [message.id, part]));
    const news = parts.map(([id, part]) => {
      if (part.type === "text") return part.state === "done" && [id, part.text];
      return awaitsCustomer(part) && [part.toolCallId, part.approval ? this.words.approval : part.input.message];
    });
    const current = new Map([...news, notice?.text && ["notice", notice.text]].filter(Boolean).map((each) => [each.join(), each[1]]));
    const fresh = [...current].filter(([key]) => this.#announced && !this.#announced.has(key));
    if (fresh.length) this.announcer.replaceChildren(...fresh.map(([, text]) => h("p", {}, text)));
    this.#announced = current;
  }
}
