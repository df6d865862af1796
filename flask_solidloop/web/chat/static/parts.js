// Shows the parts of a message. `reply(part)` posts an answer or a decision.
import { button, h } from "./dom.js";

// The only HTML that is ever parsed is the server's own rendering of Markdown.
const asIs = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("solidloop-chat", asIs) ?? asIs;

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const plain = (text, kind = "") => h("div", { class: `plain ${kind}`, dir: "auto" }, text);
const spaced = (name) => name.replace(/^tool-/, "").replaceAll("_", " ");

export function renderPart(part, words, reply) {
  if (part.type === "text") return text(part);
  if (part.type === "file") return file(part, words);
  if (part.type === "sources") return sources(part.sources, words);
  if (part.type === "reasoning") return h("details", {}, h("summary", {}, words.reasoning), plain(part.text));
  if (part.toolCallId.startsWith("ask-")) return question(part, words, reply);
  return tool(part, words, reply);
}

function text(part) {
  if (part.html === undefined) return plain(part.text, "text");
  const prose = h("div", { class: "prose text" });
  prose.innerHTML = policy.createHTML(part.html);
  for (const block of prose.children) block.dir = "auto";
  for (const wide of prose.querySelectorAll("pre, table")) wide.tabIndex = 0;
  return prose;
}

function file({ url, mediaType, filename }, words) {
  const name = filename ?? words.file;
  const shown = /^image\/(png|jpeg|gif|webp)$/.test(mediaType) ? h("img", { src: url, alt: name }) : name;
  return h("a", { class: typeof shown === "string" ? "chip" : "picture", href: url, target: "_blank" }, shown);
}

function sources(all, words) {
  const link = ({ url, title }) =>
    url ? h("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer nofollow" }, title) : title;
  const items = all.map((source) => h("li", { dir: "auto" }, link(source)));
  return h("ol", { class: "sources", "aria-label": words.sources }, items);
}

function values(value, words) {
  const shown = (each) => (typeof each === "boolean" ? words[each ? "yes" : "no"] : asText(each));
  if (value?.constructor !== Object) return plain(shown(value));
  const rows = Object.entries(value).map(([name, each]) => [h("dt", {}, spaced(name)), h("dd", { dir: "auto" }, shown(each))]);
  return h("dl", {}, rows.flat());
}

function tool(part, words, reply) {
  const name = spaced(part.type);
  if (part.state !== "approval-requested") {
    const result = part.output ?? part.errorText;
    const summary = part.state === "output-denied" ? `${name}: ${words.rejected}` : name;
    return h("details", {}, h("summary", {}, summary), values(part.input, words), result && plain(result));
  }
  const decide = (approved) => () => reply({ approval: { id: part.approval.id, approved } });
  return h(
    "div",
    { class: "card", role: "group", "aria-label": words.approval },
    h("b", {}, `${words.approval} `, h("span", { class: "quiet" }, name)),
    part.approval.requestReason && plain(part.approval.requestReason),
    values(part.input, words),
    h("div", { class: "row" }, button(words.approve, decide(true), "primary"), button(words.reject, decide(false))),
  );
}

function question({ toolCallId, input, state, output }, words, reply) {
  const asked = h("b", { class: "plain", dir: "auto", id: toolCallId }, input.message);
  if (state !== "input-available") {
    return h("div", { class: "card done" }, asked, state === "output-error" ? words.unanswered : values(output, words));
  }
  const answer = (typed) => reply({ toolCallId, state: "output-available", typed });
  const skip = button(words.decline, () => reply({ toolCallId, state: "output-error" }), "plain-button");
  const [first] = input.fields;
  const isOneClick = first?.name === "" && options(first).length && options(first).length <= 6;
  const controls = isOneClick
    ? [h("div", { class: "row" }, options(first).map((each) => button(label(first, each, words), () => answer({ "": each }))), skip)]
    : [
        ...input.fields.map((each) => field(each, toolCallId, words)),
        h("div", { class: "row" }, h("button", { class: "primary" }, words.answer), skip),
      ];
  const onsubmit = (event) => {
    event.preventDefault();
    const named = [...event.target.querySelectorAll("[data-name]")];
    answer(Object.fromEntries(named.map((control) => [control.dataset.name, control.value])));
  };
  const error = input.error && plain(input.error, "error");
  return h("form", { class: "card", "aria-labelledby": toolCallId, onsubmit }, asked, error, controls);
}

const options = (field) => (field.kind === "boolean" ? ["yes", "no"] : field.choices.map(asText));
const label = (field, option, words) => (field.kind === "boolean" ? words[option] : option);

function field(field, questionId, words) {
  const shared = { "data-name": field.name, required: field.is_required, "aria-labelledby": field.name ? null : questionId };
  const type = { date: "date", integer: "number", number: "number" }[field.kind] ?? "text";
  const choices = options(field).map((each) => h("option", { value: each }, label(field, each, words)));
  const control = choices.length
    ? h("select", shared, h("option", { value: "" }, words.choose), choices)
    : h("input", { ...shared, type, step: field.kind === "number" && "any", dir: type === "text" && "auto" });
  control.value = field.default;
  const name = field.name && h("span", {}, field.label, !field.is_required && h("small", {}, ` (${words.optional})`));
  return h("label", {}, name, control, field.description && h("small", {}, field.description));
}
