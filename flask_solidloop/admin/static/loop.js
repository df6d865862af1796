// Keeps a loop's page live. The stream brings the text of the turn in flight, which is only ever
// added as text, and word of each change, for which the server renders the page's tail again.
(() => {
  const transcript = document.querySelector("#transcript");
  const tail = () => document.querySelector("#tail");
  let source;
  let draft = {};
  const reports = new Map();
  let latestRevision = 0;
  let isRefreshing = false;

  // Call it before a change, and what it returns after: a reader at the end stays at the end.
  function markTheEnd() {
    const overhang = () => transcript.getBoundingClientRect().bottom - innerHeight;
    const wasAtTheEnd = overhang() < 60;
    return () => wasAtTheEnd && overhang() > 0 && scrollBy(0, overhang());
  }

  function paint() {
    const article = document.querySelector(`[data-draft="${draft.message}"]`);
    for (const place of article?.querySelectorAll("[data-stream]") ?? []) {
      const fresh = draft[place.dataset.stream].slice(place.shown ?? 0);
      if (!fresh) continue;
      place.append(fresh);
      place.shown = (place.shown ?? 0) + fresh.length;
      place.parentElement.hidden = false;
      article.querySelector("[data-age]").silentSince = Date.now();
    }
  }

  function showSilence() {
    const note = document.querySelector("[data-age]");
    if (!note) return;
    note.silentSince ??= Date.now() - 1000 * note.dataset.age;
    const minutes = Math.floor((Date.now() - note.silentSince) / 60_000);
    note.textContent = `No text from the model for ${minutes} min`;
    note.hidden = minutes < 1;
  }

  function write({ type, data }) {
    const { message, offset, text } = JSON.parse(data);
    if (draft.message !== message) draft = { message, text: "", reasoning: "" };
    draft[type] = offset ? draft[type] + text : text;
    const follow = markTheEnd();
    paint();
    follow();
  }

  // A report may come before the page shows its call as running, and is kept until then.
  function report({ data }) {
    const { call, message, done, total } = JSON.parse(data);
    reports.set(call, { message, done, total });
    paintReports();
  }

  function paintReports() {
    for (const place of document.querySelectorAll("[data-progress]")) {
      const call = Number(place.dataset.progress);
      if (!reports.has(call)) continue;
      const { message, done, total } = reports.get(call);
      reports.delete(call);
      place.hidden = false;
      place.firstChild.textContent = message;
      Object.assign(place.lastChild, { hidden: done === null || !total, max: total || 1, value: done ?? 0 });
    }
  }

  async function refresh({ anyway } = {}) {
    if (isRefreshing || (!anyway && Number(tail().dataset.revision) >= latestRevision)) return;
    isRefreshing = true;
    const before = tail();
    const how = { source: transcript, target: before, swap: "outerHTML" };
    let wasPutOff = false;
    before.addEventListener("swap-put-off", () => (wasPutOff = true));
    await htmx.ajax("GET", before.dataset.changes, how).catch(() => {});
    setTimeout(() => {
      isRefreshing = false;
      refresh();
    }, tail() === before && !wasPutOff ? 3000 : 50);
  }

  // A hidden tab closes its stream: a browser has only six connections to a server.
  function connect() {
    source?.close();
    if (document.hidden) return;
    const own = (source = new EventSource(transcript.dataset.url));
    own.addEventListener("text", write);
    own.addEventListener("reasoning", write);
    own.addEventListener("progress", report);
    own.addEventListener("revision", ({ data }) => {
      latestRevision = JSON.parse(data).revision;
      refresh();
    });
    // After an answer that is no stream, as during a deploy, a browser would give up for good.
    own.addEventListener("error", () => {
      if (own.readyState === EventSource.CLOSED) setTimeout(() => own === source && recover(), 3000);
    });
  }

  function recover() {
    refresh({ anyway: true }); // It finds out if the loop is gone, or the visitor signed out.
    connect();
  }

  let follow;
  transcript.addEventListener("htmx:beforeSwap", ({ target }) => {
    if (target === tail()) follow = markTheEnd();
  });
  document.addEventListener("htmx:afterSettle", () => {
    paint();
    paintReports();
    follow?.();
    follow = null;
  });
  document.addEventListener("visibilitychange", connect);
  document.body.addEventListener("changed", connect);

  setInterval(showSilence, 1000);
  if (!location.hash) transcript.scrollIntoView({ block: "end" });
  connect();
})();
