// The client of the TypeScript SDK 1.x, with the same usage and output as oauth-client.mjs.
import { createInterface } from "node:readline";
import { UnauthorizedError } from "@modelcontextprotocol/sdk/client/auth.js";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { createAuthProvider } from "./auth-provider.mjs";

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const readLine = async () => (await lines.next()).value;
const authProvider = createAuthProvider("TypeScript 1", (visit) => console.log(JSON.stringify({ visit })));
// These two methods are optional. Without them, the client repeats discovery at each login.
delete authProvider.discoveryState;
delete authProvider.saveDiscoveryState;

async function callTool(name) {
  const client = new Client({ name: "typescript-client", version: "1.0.0" });
  const transport = new StreamableHTTPClientTransport(new URL(process.argv[2]), { authProvider });
  try {
    await client.connect(transport);
    return (await client.callTool({ name })).content[0].text;
  } catch (error) {
    if (!(error instanceof UnauthorizedError)) throw error;
    await transport.finishAuth(new URL(await readLine()).searchParams.get("code"));
    return await callTool(name);
  } finally {
    await client.close();
  }
}

for (let name; (name = await readLine()); ) console.log(JSON.stringify({ result: await callTool(name) }));
