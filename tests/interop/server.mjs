// A server on the TypeScript SDK, for both eras, with no authentication. Usage: node server.mjs PORT
import { createServer } from "node:http";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";

const text = (value) => ({ content: [{ type: "text", text: String(value) }] });
let readCount = 0;

function createMcpServer({ requestInfo }) {
  const cacheHints = { "tools/list": { ttlMs: 60_000, cacheScope: "public" } };
  const server = new McpServer({ name: "typescript-server", version: "1.0.0" }, { cacheHints });
  const inputSchema = z.object({ a: z.number(), b: z.number() });
  server.registerTool("add", { inputSchema }, ({ a, b }) => text(a + b));
  server.registerTool("headers", {}, () => text(JSON.stringify(Object.fromEntries(requestInfo.headers))));
  // Its text counts the reads that reached the server, so a repeated number is a cache hit.
  const cacheHint = { ttlMs: 60_000, cacheScope: "private" };
  server.registerResource("reads", "count://reads", { cacheHint }, (uri) => ({
    contents: [{ uri: uri.href, text: String(++readCount) }],
  }));
  return server;
}

createServer(toNodeHandler(createMcpHandler(createMcpServer))).listen(Number(process.argv[2]), "127.0.0.1");
