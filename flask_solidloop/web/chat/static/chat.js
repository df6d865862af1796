// <solidloop-chat>. It only ever shows what the server has, which it polls, so that no reload, lost
// connection or retried turn can lose or double anything, and no thread of the server is held.
import { Api, newId } from "./api.js";
import { ChatList } from "./chat_list.js";
import { Composer } from "./composer.js";
import { h, iconButton } from "./dom.js";
import { Transcript, isLive } from "./transcript.js";

// Seconds between two polls, unless the server asks for more.
const [AT_WORK, WAITING, AT_REST] = [0.2, 2, 10];

const emptyChat = (id) => ({ id, messages: [], progress: [], before: null });

class Chat extends HTMLElement {
  #chat = emptyChat(newId());
  #timer;
  #newestRead = 0;
  #onVisible = () => document.hidden || this.#refresh();

  connectedCallback() {
    if (!this.shadowRoot) this.#build();
    document.addEventListener("visibilitychange", this.#onVisible);
    this.#open(this.getAttribute("chat") || this.#remembered() || null);
    this.#loadChats();
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this.#onVisible);
    clearTimeout(this.#timer);
  }

  #build() {
    const words = (this.words = JSON.parse(this.getAttribute("words")));
    const api = (this.api = new Api(this.getAttribute("url"), words));
    const post = (message, more) => (this.#remembered(this.#chat.id), this.#act(api.post(this.#chat.id, message, more)));
    const lastAsked = () => this.#chat.messages.findLast((message) => message.role === "user");
    this.transcript = new Transcript(words, {
      reply: ({ id, role }, part) => post({ id, role, parts: [part] }),
      edit: (message) => post(message, { messageId: message.id }),
      regenerate: () => post(lastAsked(), { trigger: "regenerate-message" }),
      showEarlier: () => this.#attempt(this.#showEarlier()),
    });
    this.composer = new Composer(words, {
      send: post,
      stop: () => this.#act(api.stop(this.#chat.id)),
      complain: (text) => this.#complain(text),
    });
    const open = (id) => (this.#showChats(false), this.#open(id), this.composer.text.focus());
    this.chats = new ChatList(words, api, {
      open,
      attempt: (promise) => this.#attempt(promise),
      delete: async (id) => {
        if (!(await this.#attempt(api.delete(id)))) return;
        if (id === this.#chat.id) this.#open(null);
        await this.#loadChats();
        this.#keepFocus();
      },
    });

    this.toggle = iconButton("chats", words.chats, () => this.#showChats(this.toggle.ariaExpanded !== "true"), "toggle");
    this.toggle.setAttribute("aria-controls", "chats");
    this.alert = h("p", { class: "alert", role: "alert" });
    const header = h("header", {}, this.toggle, h("h2", {}, words.title), iconButton("add", words.new_chat, () => open(null)));
    const main = h("div", { class: "main" }, this.transcript.element, this.transcript.announcer, this.composer.element);
    const onkeydown = ({ key }) => key === "Escape" && this.toggle.ariaExpanded === "true" && (this.#showChats(false), this.toggle.focus());
    this.frame = h("section", { class: "frame", "aria-label": words.title, hidden: true, onkeydown }, header, this.alert, this.chats.element, main);
    // The second click of a double click would hit the next question's button, which nobody has read.
    const ignoreRepeat = (event) => event.detail > 1 && event.target.closest("button") && (event.preventDefault(), event.stopPropagation());
    this.frame.addEventListener("click", ignoreRepeat, { capture: true });
    const onload = () => ((this.frame.hidden = false), this.#show(this.#chat, { scrollToEnd: true }));
    const styles = h("link", { rel: "stylesheet", href: new URL("chat.css", import.meta.url), nonce: this.nonce, onload });
    this.attachShadow({ mode: "open" }).append(styles, this.frame);
    this.#showChats(false);
  }

  #showChats(isShown) {
    this.toggle.ariaExpanded = isShown;
    this.frame.classList.toggle("listing", isShown);
  }

  #loadChats() {
    return this.#attempt(this.chats.load().then(({ uploads }) => (this.composer.attach.hidden = !uploads)));
  }

  #open(id) {
    this.#complain("");
    this.#show(emptyChat(id ?? newId()));
    this.#remembered(id ?? "");
    clearTimeout(this.#timer);
    this.#newestRead++;
    if (id) this.#refresh({ scrollToEnd: true });
  }

  /** Reads the end of the chat again. Only the newest of overlapping reads counts. */
  async #refresh(options) {
    clearTimeout(this.#timer);
    const [read, known] = [++this.#newestRead, this.#chat];
    let pause = WAITING;
    try {
      let chat = await this.api.history(known.id, known.messages.length ? "&limit=2" : "");
      const kept = chat.before === null ? 0 : this.#chat.messages.findIndex(({ id }) => id === chat.messages[0]?.id);
      if (kept < 0 && known.messages.length) chat = await this.api.history(known.id);
      if (read !== this.#newestRead) return;
      if (kept > 0) Object.assign(chat, { messages: [...this.#chat.messages.slice(0, kept), ...chat.messages], before: this.#chat.before });
      if (this.alert.isOfRead) this.#complain("");
      this.#show(chat, options);
      this.#remembered(chat.id);
      const isAtWork = isLive(chat) && [null, "children"].includes(chat.waitingFor);
      pause = Math.max(chat.pollAfter, isAtWork ? AT_WORK : isLive(chat) ? WAITING : AT_REST);
    } catch (error) {
      if (read !== this.#newestRead) return;
      // It is new or deleted, or another customer has signed in.
      if (error.status === 404) return this.#remembered(""), this.#show(emptyChat(known.id)), known.status && this.#loadChats();
      this.#complain(error.message, { isOfRead: true });
    }
    if (this.isConnected && !document.hidden) this.#timer = setTimeout(() => this.#refresh(), 1000 * pause);
  }

  async #showEarlier() {
    const page = await this.api.history(this.#chat.id, `&before=${this.#chat.before}`);
    if (page.id !== this.#chat.id || this.#chat.messages.some(({ id }) => id === page.messages[0]?.id)) return;
    this.#show({ ...this.#chat, messages: [...page.messages, ...this.#chat.messages], before: page.before });
  }

  #show(chat, options) {
    const hadFocus = this.shadowRoot.activeElement;
    this.#chat = chat;
    this.transcript.show(chat, options);
    this.chats.show(chat.id);
    this.composer.stop.hidden = !isLive(chat);
    this.composer.element.hidden = Boolean(chat.isClosed);
    if (hadFocus) this.#keepFocus();
  }

  /** The button that was pressed may be gone. */
  #keepFocus() {
    if (!this.shadowRoot.activeElement) this.transcript.element.focus({ preventScroll: true });
  }

  /** Waits for a request that changes the chat, and shows what came of it. */
  async #act(request) {
    const isNew = this.#chat.messages.length <= 2;
    const isDone = await this.#attempt(request);
    await this.#refresh({ scrollToEnd: isDone });
    if (isDone && isNew) this.#loadChats();
    if (isDone) this.#complain("");
    return isDone;
  }

  #attempt(request) {
    return request.then(() => true, (error) => (this.#complain(error.message), false));
  }

  #complain(text, { isOfRead = false } = {}) {
    if (this.alert.textContent !== text) this.alert.textContent = text;
    this.alert.isOfRead = isOfRead || text === this.words.offline;
  }

  /** Reads the tab's chat, which outlasts a reload, or sets it. Empty text is none. */
  #remembered(id) {
    const key = `solidloop-chat ${this.api.url}`;
    try {
      return id !== undefined ? sessionStorage.setItem(key, id) : sessionStorage.getItem(key);
    } catch {
      return null; // The browser may forbid storage.
    }
  }
}

if (!customElements.get("solidloop-chat")) customElements.define("solidloop-chat", Chat);
