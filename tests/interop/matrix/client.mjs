// The TypeScript SDK's client, with its own OAuth and default settings. Usage: node client.mjs MAJOR_VERSION JOB
// JOB is {url, call, confirmed_call} as JSON. clients.py describes the steps and the report, which goes to stdout.
import { createAuthProvider, redirectUrl } from "../auth-provider.mjs";

const [majorVersion, job] = [process.argv[2], JSON.parse(process.argv[3])];

async function loadSdk() {
  if (majorVersion === "2") return { ...(await import("@modelcontextprotocol/client")), elicit: "elicitation/create" };
  const paths = ["client/index.js", "client/streamableHttp.js", "client/auth.js", "types.js"];
  const sdk = Object.assign({}, ...(await Promise.all(paths.map((path) => import(`@modelcontextprotocol/sdk/${path}`)))));
  return { ...sdk, elicit: sdk.ElicitRequestSchema };
}
const { Client, StreamableHTTPClientTransport, UnauthorizedError, elicit } = await loadSdk();

// Follows the redirects of a login as a browser does, and returns the callback's parameters.
async function followLogin(url) {
  const cookies = new Map();
  while (!url.href.startsWith(redirectUrl)) {
    const response = await fetch(url, { redirect: "manual", headers: { cookie: [...cookies.values()].join("; ") } });
    if (!response.headers.has("location")) throw new Error(await response.text());
    for (const cookie of response.headers.getSetCookie()) cookies.set(cookie.split("=")[0], cookie.split(";")[0]);
    url = new URL(response.headers.get("location"), url);
  }
  return url.searchParams;
}

let loginUrl;
const authProvider = createAuthProvider("TypeScript", (url) => void (loginUrl = url));

const report = { lists: [], prompts: [], outcomes: [] };
const actions = ["decline", "accept"];

async function connect() {
  const client = new Client({ name: "typescript-client", version: "1.0.0" }, { capabilities: { elicitation: {} } });
  client.setRequestHandler(elicit, ({ params }) => ({ action: actions[report.prompts.push(params.message) - 1] }));
  const transport = new StreamableHTTPClientTransport(new URL(job.url), { authProvider });
  try {
    await client.connect(transport);
    return client;
  } catch (error) {
    if (!(error instanceof UnauthorizedError) || authProvider.tokens()) throw error;
    const callback = await followLogin(loginUrl);
    await transport.finishAuth(majorVersion === "2" ? callback : callback.get("code"));
    return connect();
  }
}

for (const calls of [[], [job.call, job.confirmed_call, job.confirmed_call]]) {
  const client = await connect();
  report.lists.push((await client.listTools()).tools.map((tool) => tool.name));
  for (const call of calls) {
    report.outcomes.push(await client.callTool(call).then((result) => result.content[0].text, String));
  }
  await client.close();
}
console.log(JSON.stringify(report));
