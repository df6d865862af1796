// The form in which a customer writes. What they have typed stays until the server has it.
import { newId } from "./api.js";
import { h, iconButton } from "./dom.js";

const LARGEST_UPLOAD = 23 * 2 ** 20; // With its Base64, that is what a request takes.

/** Enter submits, except while an input method composes, or on a phone's keyboard. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export class Composer {
  #files = [];
  #attempt = null;

  /** `send(message)` resolves to whether the server has taken it. */
  constructor(words, { send, stop, complain }) {
    Object.assign(this, { words, send, complain });
    this.text = h("textarea", {
      rows: 1,
      dir: "auto",
      placeholder: words.placeholder,
      "aria-label": words.placeholder,
      onkeydown: submitOnEnter,
      onpaste: (event) => this.#add(event.clipboardData.files),
    });
    const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: () => this.#pick(picker) });
    this.attach = iconButton("attach", words.attach, () => picker.click());
    this.stop = iconButton("stop", words.stop, () => (this.text.focus(), stop()), "stop");
    this.attach.hidden = this.stop.hidden = true;
    this.chips = h("div", { class: "row chips" });
    const submit = Object.assign(iconButton("send", words.send, () => {}, "primary"), { type: "submit" });
    this.element = h(
      "form",
      { class: "composer", onsubmit: (event) => (event.preventDefault(), this.#submit()) },
      this.chips,
      h("div", { class: "box" }, this.attach, picker, this.text, this.stop, submit),
    );
  }

  #pick(picker) {
    this.#add(picker.files);
    picker.value = "";
  }

  #add(files) {
    if (this.attach.hidden) return;
    const all = [...this.#files, ...files];
    if (all.reduce((sum, file) => sum + file.size, 0) > LARGEST_UPLOAD) return this.complain(this.words.too_large);
    this.#show(all);
  }

  #show(files) {
    this.#files = files;
    const remove = (file) => () => (this.#show(files.filter((each) => each !== file)), this.text.focus());
    const chip = (file) => h("span", { class: "chip" }, file.name, iconButton("remove", `${this.words.remove} ${file.name}`, remove(file)));
    this.chips.replaceChildren(...files.map(chip));
  }

  async #submit() {
    const [text, files] = [this.text.value, this.#files];
    if (this.#attempt?.isInFlight || !(text.trim() || files.length)) return;
    // A second try has the same id, since the first may have arrived.
    const isSame = this.#attempt?.text === text && this.#attempt.files === files;
    const attempt = (this.#attempt = { id: isSame ? this.#attempt.id : newId(), text, files, isInFlight: true });
    const parts = await Promise.all(files.map(filePart)).catch(() => this.complain(this.words.unreadable));
    const isSent = parts && (await this.send({ id: attempt.id, role: "user", parts: [...parts, { type: "text", text }] }));
    attempt.isInFlight = false;
    if (!isSent) return;
    this.#attempt = null;
    if (this.text.value.startsWith(text)) this.text.value = this.text.value.slice(text.length);
    this.#show(this.#files.filter((file) => !files.includes(file)));
  }
}

function filePart(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: reject });
    reader.onload = () => resolve({ type: "file", mediaType: file.type, filename: file.name, url: reader.result });
    reader.readAsDataURL(file);
  });
}
