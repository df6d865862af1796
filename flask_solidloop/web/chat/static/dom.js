// Builds elements. Text is only ever added as text.

/** Properties that begin with "on" are listeners, and the rest attributes. */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const button = (label, onclick, kind) => h("button", { type: "button", class: kind, onclick }, label);

const ICONS = {
  chats: "M4 6h16M4 12h16M4 18h10",
  add: "M12 5v14M5 12h14",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  attach: "M8 9v7a4 4 0 0 0 8 0V7a2.5 2.5 0 0 0-5 0v9",
  edit: "M5 19l1-4L16 5l3 3L9 18z",
  again: "M19 12a7 7 0 1 1-2.5-5.4M17 3v4h-4",
  remove: "M7 7l10 10M17 7L7 17",
  delete: "M5 7h14M10 4h4M7 7l1 13h8l1-13",
};

export function iconButton(icon, label, onclick, kind = "") {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.ariaHidden = "true";
  path.setAttribute("d", ICONS[icon]);
  svg.append(path);
  return h("button", { type: "button", class: `icon ${kind}`, "aria-label": label, title: label, onclick }, svg);
}

/**
 * Makes a parent's children those of `items`, each `[key, state, build]`. One whose key and state are as
 * before is left alone, so what is typed, selected or focused in it stays.
 */
export function reconcile(parent, items) {
  const known = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const wanted = items.map(([key, state, build]) => {
    const signature = JSON.stringify(state);
    if (known.get(key)?.signature === signature) return known.get(key);
    const built = Object.assign(build(), { signature });
    built.dataset.key = key;
    return built;
  });
  for (const child of known.values()) if (!wanted.includes(child)) child.remove();
  wanted.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}
