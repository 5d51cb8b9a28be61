// The TypeScript SDK's client and its own OAuth. Usage: node oauth-client.mjs URL
// Each line of stdin names a tool to call. Prints {result}, or first {visit} and then reads the callback's URL.
import { createInterface } from "node:readline";
import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";
import { createAuthProvider } from "./auth-provider.mjs";

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const read = async () => (await lines.next()).value;
const authProvider = createAuthProvider("TypeScript", (visit) => console.log(JSON.stringify({ visit })));

async function call(name) {
  const client = new Client({ name: "typescript-client", version: "1.0.0" }, { versionNegotiation: { mode: "auto" } });
  const transport = new StreamableHTTPClientTransport(new URL(process.argv[2]), { authProvider });
  try {
    await client.connect(transport);
    return (await client.callTool({ name })).content[0].text;
  } catch (error) {
    if (!(error instanceof UnauthorizedError)) throw error;
    await transport.finishAuth(new URL(await read()).searchParams);
    return await call(name);
  } finally {
    await client.close();
  }
}

for (let name; (name = await read()); ) console.log(JSON.stringify({ result: await call(name) }));
