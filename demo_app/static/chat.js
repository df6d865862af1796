// Keeps a conversation up to date from the events of `solidloop.stream_response`.

const NOTES = {
  approval: "A member of staff has to approve this. Please wait.",
  decision: "A member of staff has to look at this. Please wait.",
  completed: "",
  paused: "This conversation is on hold.",
  failed: "Something went wrong. Please try again.",
  stopped: "This conversation was stopped.",
};

const transcript = document.getElementById("transcript");
const status = document.getElementById("status");
const events = new EventSource(transcript.dataset.stream);

function on(name, handle) {
  events.addEventListener(name, (event) => handle(JSON.parse(event.data)));
}

// A new stream replays what the page already shows, so bubbles go by their message's id.
function bubble(message, role = "assistant") {
  const id = `message-${message}`;
  const found = document.getElementById(id) ?? document.createElement("p");
  if (found.parentNode !== transcript) {
    transcript.append(Object.assign(found, { id, className: `bubble ${role}` }));
  }
  return found;
}

on("text", ({ message, text }) => bubble(message).append(text));
on("reset", ({ message }) => bubble(message).remove());
on("message", ({ message, role, text }) => bubble(message, role).replaceChildren(text));
on("status", (loop) => {
  // The server draws a report, once there is one.
  if (loop.status === "completed" && "awaitsReport" in transcript.dataset) location.reload();
  status.textContent = NOTES[loop.waiting_for] ?? NOTES[loop.status] ?? "Working on it…";
});
