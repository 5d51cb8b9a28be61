// The TypeScript SDK's client. Reads one job from stdin:
//   url          the MCP endpoint
//   calls        [[method of Client, its argument], ...]
//   era          "modern" (the default), "legacy", or "auto" to negotiate
//   token        a bearer token, or
//   credentials  {clientId, clientSecret, scope}, for the SDK to find the issuer and get its own
// Prints {version, results}, with {error} in place of a call that failed; or {error} if it cannot connect.
import { json } from "node:stream/consumers";
import { Client, ClientCredentialsProvider, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const { url, calls, era = "modern", token, credentials } = await json(process.stdin);

const describeError = (error) => ({ error: { name: error.name, code: error.code, message: error.message } });
const mode = era === "modern" ? { pin: "2026-07-28" } : era;
const client = new Client({ name: "typescript-client", version: "1.0.0" }, { versionNegotiation: { mode } });
client.waitForSubscriptionEnd = async (filter) => (await client.listen(filter)).closed;
const transport = new StreamableHTTPClientTransport(new URL(url), {
  authProvider: credentials ? new ClientCredentialsProvider(credentials) : token && { token: async () => token },
});

async function run() {
  await client.connect(transport);
  const results = [];
  for (const [method, argument] of calls) results.push(await client[method](argument).catch(describeError));
  const version = client.getNegotiatedProtocolVersion();
  await transport.terminateSession();
  return { version, results };
}

console.log(JSON.stringify(await run().catch(describeError)));
await client.close();
