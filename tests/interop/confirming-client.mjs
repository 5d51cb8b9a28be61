// The TypeScript SDK's client, which responds to every elicitation with ACTION.
// Usage: node confirming-client.mjs URL ACTION, with the token in TOKEN. Prints {prompts, result} or {prompts, error}.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, action] = process.argv.slice(2);
const options = { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: "auto" } };
const client = new Client({ name: "confirming-client", version: "1.0.0" }, options);
const prompts = [];
client.setRequestHandler("elicitation/create", async ({ params }) => {
  prompts.push(params.message);
  return { action, content: params.requestedSchema.properties.reason ? { reason: "old" } : {} };
});
const authProvider = { token: async () => process.env.TOKEN };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { authProvider }));
const outcome = await client.callTool({ name: "delete_file", arguments: { path: "/notes.txt" } }).then(
  (result) => ({ result }),
  (error) => ({ error: error.data }),
);
console.log(JSON.stringify({ prompts, ...outcome }));
await client.close();
