// Keeps what a person has typed, and their place on the page, through actions and refreshes.
(() => {
  const on = (name, listener) => document.addEventListener(name, listener, true);

  // A form that has been sent loses the text that went out, and keeps what was typed since.
  const sentTexts = new WeakMap();
  on("htmx:beforeRequest", ({ detail: { elt } }) => {
    if (elt.matches("[data-resets]")) sentTexts.set(elt, elt.querySelector("textarea").value);
  });
  on("htmx:afterRequest", ({ detail: { elt, successful } }) => {
    if (!successful || !sentTexts.has(elt)) return;
    const [box, sent] = [elt.querySelector("textarea"), sentTexts.get(elt)];
    if (box.value.startsWith(sent)) box.setRangeText("", 0, sent.length, "preserve");
  });

  // The last answer must not pass for that of a request which is refused, here or by the server.
  for (const name of ["htmx:beforeRequest", "invalid"]) {
    on(name, ({ target }) => target.closest("form")?.querySelector(".answer")?.replaceChildren());
  }

  // After Back, a browser may restore what was last typed, and the rows are those of the address.
  addEventListener("pageshow", ({ persisted }) => {
    if (persisted) for (const form of document.querySelectorAll("form[autocomplete=off]")) form.reset();
  });

  // When the element with the focus is replaced or turned off, the nearest part around it gets
  // the focus. The button in its place does not: a second Enter would undo the first.
  let focused = null;
  let surroundings = [];
  on("focusin", ({ target }) => {
    focused = target;
    surroundings = [];
    for (let part = target; part; part = part.parentElement) {
      if (part.id && !part.matches("button")) surroundings.push(part.id);
    }
  });
  on("pointerdown", () => (focused = null));
  document.addEventListener("htmx:afterSettle", () => {
    const hasNoFocus = document.activeElement === document.body || document.activeElement.disabled;
    if (!focused || !hasNoFocus || (focused.isConnected && !focused.disabled)) return;
    const part = surroundings.map((id) => document.getElementById(id)).find(Boolean);
    if (part && part.tabIndex < 0) part.tabIndex = -1;
    part?.focus({ preventScroll: true });
  });
})();
