// The customer's earlier chats.
import { button, h, iconButton, reconcile } from "./dom.js";

export class ChatList {
  #chats = [];
  #before = null;

  /** `actions` has `open(id)`, `delete(id)` and `attempt(promise)`, which shows a failure. */
  constructor(words, api, actions) {
    Object.assign(this, { words, api, actions });
    this.list = h("ul");
    this.element = h("nav", { id: "chats", "aria-label": words.chats }, h("h3", {}, words.chats), this.list);
  }

  /** Resolves to the server's answer. */
  async load(before) {
    const page = await this.api.chats(before);
    [this.#chats, this.#before] = [[...(before ? this.#chats : []), ...page.chats], page.before];
    this.show(this.currentId);
    return page;
  }

  show(currentId) {
    this.currentId = currentId;
    const { words } = this;
    const items = this.#chats.map((chat) => [`chat ${chat.id}`, [chat.title, chat.id === currentId], () => this.#row(chat)]);
    const more = () => this.actions.attempt(this.load(this.#before));
    if (this.#before) items.push(["more", 0, () => h("li", {}, button(words.more, more, "plain-button"))]);
    if (!items.length) items.push(["none", 0, () => h("li", { class: "quiet" }, words.no_chats)]);
    reconcile(this.list, items);
  }

  #row({ id, title, updatedAt }) {
    const { words, actions } = this;
    const name = title || words.untitled;
    const day = new Date(updatedAt).toLocaleDateString(this.#locale(), { dateStyle: "medium" });
    const properties = { type: "button", class: "open", "aria-current": id === this.currentId && "true", onclick: () => actions.open(id) };
    const remove = () => confirm(words.confirm_delete) && actions.delete(id);
    return h("li", {}, h("button", properties, h("span", { dir: "auto" }, name), h("small", {}, day)), iconButton("delete", `${words.delete}: ${name}`, remove));
  }

  #locale() {
    try {
      return new Intl.Locale(document.documentElement.lang.replace("_", "-"));
    } catch {
      return undefined;
    }
  }
}
