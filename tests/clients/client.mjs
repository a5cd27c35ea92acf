// Prints what an official TypeScript client sees. Usage: client.mjs URL TOKEN v1|v2|v2-modern
const [url, token, kind] = process.argv.slice(2);
const { Client, StreamableHTTPClientTransport } =
  kind === "v1"
    ? {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      }
    : await import("@modelcontextprotocol/client");

const client = new Client({ name: "test", version: "1" }, kind === "v2-modern" ? { versionNegotiation: { mode: "auto" } } : {});
const requestInit = { headers: { Authorization: `Bearer ${token}` } };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));

const progress = [];
const options = { onprogress: (event) => progress.push(event.progress) };
const { tools } = await client.listTools();
const paid = await client.callTool({ name: "refund", arguments: { amount: 5 } }, ...(kind === "v1" ? [undefined, options] : [options]));
const old = await client.callTool({ name: "old", arguments: {} });
const refused = await client.callTool({ name: "refund", arguments: { amount: 500 } });
const review = await client.callTool({ name: "review", arguments: {} });
const rows = await client.callTool({ name: "rows", arguments: {} });
await client.close();

console.log(
  JSON.stringify({
    tools: tools.map((tool) => tool.name),
    old: old.content[0].text,
    paid: paid.structuredContent,
    progress,
    review: review.structuredContent.text.split("\n")[1],
    rows: rows.content[0].text.slice(0, 19),
    is_error: refused.isError,
    sentence: refused.content[0].text,
    code: refused._meta["pawlgate/refusal"].code,
  }),
);
