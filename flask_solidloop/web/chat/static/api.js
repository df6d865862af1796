// The requests to the blueprint. A failure is an Error whose message is for the customer.

const WORD_OF_STATUS = { 401: "signed_out", 413: "too_large", 415: "unreadable" };

export const newId = () => crypto.getRandomValues(new BigUint64Array(2)).reduce((id, n) => id + n.toString(36), "");

export class Api {
  constructor(url, words) {
    Object.assign(this, { url, words });
  }

  chats = (before) => this.#request("GET", `/chats${before ? `?before=${before}` : ""}`);
  history = (id, query = "") => this.#request("GET", `/chat/${encodeURIComponent(id)}?widget${query}`);
  post = (id, message, more) => this.#request("POST", "/chat", { id, messages: [message], ...more });
  stop = (id) => this.#request("POST", `/chat/${encodeURIComponent(id)}/stop`);
  delete = (id) => this.#request("DELETE", `/chat/${encodeURIComponent(id)}`);

  async #request(method, path, body) {
    const fail = (message, status) => Promise.reject(Object.assign(new Error(message), { status }));
    const headers = { Accept: "application/json", ...(body && { "Content-Type": "application/json" }) };
    const options = { method, headers, body: JSON.stringify(body), credentials: "include", redirect: "manual" };
    let response, text;
    try {
      response = await fetch(this.url + path, { ...options, signal: AbortSignal.timeout(body ? 300_000 : 30_000) });
      text = await response.text();
    } catch {
      return fail(this.words.offline, 0);
    }
    const type = response.headers.get("Content-Type") ?? "";
    if (response.status === 204) return null;
    if (response.ok && type.includes("json")) return JSON.parse(text);
    // The app's own login may answer with a redirect, or with its form.
    const status = response.ok || response.type === "opaqueredirect" ? 401 : response.status;
    const word = this.words[response.headers.get("X-Chat-Refusal") ?? WORD_OF_STATUS[status]];
    return fail(word ?? (type.startsWith("text/plain") && status < 500 ? text : this.words.went_wrong), status);
  }
}
