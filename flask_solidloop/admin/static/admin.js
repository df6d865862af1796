// What every page does: local times, notices, copying, and refreshes that disturb nobody.
(() => {
  const on = (name, listener) => document.addEventListener(name, listener);
  const notice = document.querySelector("#notice");

  function tell(text) {
    notice.firstElementChild.textContent = text;
    notice.hidden = !text;
  }

  const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const today = new Intl.DateTimeFormat([], { ...clock, second: "2-digit" });
  const otherDay = new Intl.DateTimeFormat([], { ...clock, month: "short", day: "numeric" });

  function localiseTimes() {
    for (const time of document.querySelectorAll("time:not([title])")) {
      const at = new Date(time.dateTime);
      const isToday = at.toDateString() === new Date().toDateString();
      time.textContent = (isToday ? today : otherDay).format(at);
      time.title = at.toString();
    }
  }

  // What the reader has unfolded stays so when its part of the page is replaced.
  const folds = new Map();
  on("click", ({ target }) => {
    const details = target.closest("summary")?.parentElement;
    if (details?.id && !target.closest("a")) folds.set(details.id, !details.open);
    if (details?.open && details.matches("[data-resets-when-folded]")) details.closest("form").reset();
  });

  on("htmx:afterSwap", () => {
    localiseTimes();
    for (const [id, isOpen] of folds) document.getElementById(id)?.toggleAttribute("open", isOpen);
  });

  on("htmx:beforeRequest", (event) => {
    const { elt, requestConfig } = event.detail;
    const isPoll = requestConfig.triggeringEvent === undefined && elt.childElementCount > 0;
    const selection = getSelection();
    const isInUse =
      elt.querySelector(":focus-visible") ||
      (!selection.isCollapsed && elt.contains(selection.anchorNode));
    const canWait = isInUse && !elt.matches("[data-urgent]");
    if (elt.matches("[data-live]") && isPoll && (document.hidden || canWait)) event.preventDefault();
  });

  const UNREACHABLE = "The server cannot be reached. This page may be out of date.";

  const FOREIGN = "That answer was not the admin's. If your sign-in has expired, load the page again.";

  // The host's own `before_request` may answer with its login form, or redirect to one on any site.
  const isForeign = (xhr) => xhr.status < 400 && !xhr.getResponseHeader("SolidLoop-Admin");
  async function signInOrTell(text) {
    const asked = await fetch(location.href, { method: "HEAD", redirect: "manual" }).catch(() => {});
    if (asked?.type === "opaqueredirect") location.reload();
    else tell(text);
  }
  on("htmx:beforeOnLoad", (event) => {
    if (!isForeign(event.detail.xhr)) return;
    event.preventDefault();
    signInOrTell(FOREIGN);
  });

  on("htmx:afterRequest", ({ detail: { elt, xhr, successful, requestConfig } }) => {
    if (successful) {
      if (requestConfig.verb === "post" || notice.textContent.startsWith(UNREACHABLE)) tell("");
      if (elt.matches("[data-changes-page]")) htmx.trigger(document.body, "changed");
    } else if (xhr.status === 401) {
      tell(FOREIGN);
    } else if (xhr.status >= 400) {
      const isOurs = xhr.getResponseHeader("Content-Type")?.startsWith("text/plain");
      if (xhr.status === 409) htmx.trigger(document.body, "changed");
      tell(isOurs ? xhr.responseText : `The server answered ${xhr.status}. Its log says why.`);
    }
  });
  on("htmx:sendError", () => signInOrTell(UNREACHABLE));
  notice.lastElementChild.addEventListener("click", () => tell(""));

  on("click", async ({ target }) => {
    if (!target.dataset.copy) return;
    const source = document.querySelector(target.dataset.copy);
    source.closest("details").open = true;
    getSelection().selectAllChildren(source); // Over plain HTTP, the rest is up to Ctrl+C.
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(source.textContent);
      target.textContent = "Copied";
    }
  });

  on("keydown", (event) => {
    const { key, target } = event;
    if (key === "Escape") {
      tell("");
    } else if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.matches("textarea")) {
      target.form.requestSubmit();
    } else if (key === "/" && !target.matches("input, textarea, select")) {
      event.preventDefault();
      document.querySelector("[role=search] input, #steer")?.focus();
    }
  });

  // What else stays at the top of the window sits below the alerts.
  const alerts = document.querySelector("#alerts");
  const makeRoom = () => document.documentElement.style.setProperty("--alerts", `${alerts.offsetHeight}px`);
  if (alerts) new ResizeObserver(makeRoom).observe(alerts);

  document.querySelector(".top [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  localiseTimes();
})();
