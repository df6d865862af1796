// Makes a click land on the button that the person saw, although the page refreshes under it.
(() => {
  const on = (name, listener) => document.addEventListener(name, listener, true);
  const SETTLING_MS = 700; // Longer than a double click, and than it takes to notice a change.

  let pointer = null;
  let isPressed = false;
  let lastSeen = null; // What the button under the pointer would have done before the change.
  let heldUntil = 0;
  let heights = new Map();

  const buttonUnderPointer = () => pointer && document.elementFromPoint(...pointer)?.closest("button");

  function actionOf(button) {
    if (button?.form?.method !== "post") return null;
    return [button.formAction, button.form.action, button.form.elements.version?.value].join();
  }

  // A button that has just come under the pointer, or has just acted, is off for a moment.
  function hold() {
    const button = buttonUnderPointer();
    const action = actionOf(button);
    if (!action) return;
    if (action !== lastSeen) heldUntil = Date.now() + SETTLING_MS;
    lastSeen = action;
    if (heldUntil <= Date.now()) return;
    button.disabled = true;
    clearTimeout(button.release);
    button.release = setTimeout(() => (button.disabled = false), heldUntil - Date.now());
  }

  for (const name of ["pointermove", "pointerdown"]) {
    on(name, ({ clientX, clientY }) => (pointer = [clientX, clientY]));
  }
  on("pointerdown", () => (isPressed = true));
  for (const name of ["pointerup", "pointercancel", "contextmenu"]) {
    on(name, () => setTimeout(() => (isPressed = false))); // After the click that follows it.
  }

  // The second click of a double click never acts, however late a busy browser delivers it.
  on("click", (event) => {
    if (event.detail > 1 && actionOf(event.target.closest("button"))) event.preventDefault();
  });

  on("htmx:beforeSwap", ({ detail, target }) => {
    if (!detail.shouldSwap || detail.requestConfig.verb !== "get") return;
    if (isPressed) {
      // A button that is replaced between press and release gets no click.
      detail.shouldSwap = false;
      target.dispatchEvent(new Event("swap-put-off"));
      return;
    }
    lastSeen = actionOf(buttonUnderPointer());
    const cards = document.querySelectorAll("[data-keeps-height]");
    heights = new Map([...cards].map((card) => [card.id, card.getBoundingClientRect().height]));
  });

  on("htmx:afterSettle", () => {
    for (const [id, height] of heights) {
      const card = document.getElementById(id);
      if (card?.querySelector(".decided")) card.style.height = `${height}px`;
    }
    hold();
  });

  on("htmx:afterRequest", ({ detail: { elt, xhr, requestConfig } }) => {
    if (requestConfig.verb !== "post" || xhr.status >= 300) return;
    lastSeen = null;
    hold();
    if (xhr.getResponseHeader("HX-Redirect")) {
      elt.inert = true; // Until the next page comes, which holds the pointer's button too.
      sessionStorage.solidloopClick = JSON.stringify({ pointer, at: Date.now() });
    }
  });

  // Until the page is "ready", base.css lets no click reach a button.
  function start() {
    document.documentElement.classList.add("ready");
    const earlier = JSON.parse(sessionStorage.solidloopClick ?? "null");
    if (!earlier || Date.now() - earlier.at >= SETTLING_MS) return;
    pointer = earlier.pointer;
    hold();
  }
  on("DOMContentLoaded", () => requestAnimationFrame(start));
})();
