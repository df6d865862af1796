// Holds one chat, and evaluates each line of stdin with `chat` in scope. Answers with its state.
import { createInterface } from "node:readline";
import { Chat } from "@ai-sdk/react";
import { DefaultChatTransport, validateUIMessages } from "ai";
import { createElement } from "react";
import { create } from "react-test-renderer";

const [base, id, customer, hookSource] = process.argv.slice(2);
const plainFetch = fetch;
globalThis.fetch = (url, options = {}) =>
  plainFetch(url, { ...options, headers: { ...options.headers, authorization: `Bearer ${customer}` } });
console.error = () => {}; // React says that its test renderer is deprecated.

const history = await fetch(`${base}/chat/${id}`);
const messages = history.ok ? await validateUIMessages(await history.json()) : [];
const data = [];
let chat;
if (hookSource) {
  const resolved = hookSource.replace(/from "(.+?)"/g, (_, name) => `from "${import.meta.resolve(name)}"`);
  const { useSupportChat } = await import(`data:text/javascript,${encodeURIComponent(resolved)}`);
  await new Promise((rendered) =>
    create(createElement(() => void rendered((chat = useSupportChat(base, id, messages))))),
  );
} else {
  const transport = new DefaultChatTransport({ api: `${base}/chat` });
  chat = new Chat({ id, messages, transport, onData: (part) => data.push(part.data) });
}

for await (const line of createInterface({ input: process.stdin })) {
  eval(line);
  const { status, error, messages } = chat;
  console.log(JSON.stringify({ status, error: error?.message, messages, data }));
}
process.exit();
