// Prints what the official TypeScript client gets for each step. Usage: tour.mjs auto|legacy STEPS TARGET, as tour.py.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [mode, steps, json] = process.argv.slice(2);
const [target, seen] = [JSON.parse(json), []];
const client = new Client({ name: "test", version: "1" }, { capabilities: { sampling: {}, elicitation: {} }, versionNegotiation: { mode } });
client.setRequestHandler("sampling/createMessage", () => ({ role: "assistant", model: "m", content: { type: "text", text: "sampled" } }));
client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { name: "Ann" } }));
const requestInit = { headers: { Authorization: `Bearer ${target.token}` } };
await client.connect(target.url ? new StreamableHTTPClientTransport(new URL(target.url), { requestInit }) : new StdioClientTransport(target));
for (const [method, params] of JSON.parse(steps)) {
  seen.push(await client[method](params));
}
await client.close();
console.log(JSON.stringify(seen));
