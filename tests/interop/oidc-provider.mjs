// oidc-provider on loopback. tests/support/oidc.py starts it and controls it through /control.
import { generateKeyPairSync, randomBytes, verify } from "node:crypto";
import { json } from "node:stream/consumers";
import Provider, { errors } from "oidc-provider";

const ACCESS_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:access_token";

const options = JSON.parse(process.argv[2]);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const initialState = () => ({ account: "alice", disabled: new Set(), resources: new Map(), requests: [] });
let state = initialState();

const lifetime = (_ctx, token) => token.resourceServer?.accessTokenTTL ?? options.lifetime;

const provider = new Provider(`http://127.0.0.1:${options.port}`, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomBytes(32).toString("hex")] },
  scopes: ["openid", "offline_access", ...options.scopes],
  claims: { openid: ["sub"], email: ["email", "email_verified"], profile: ["name"] },
  clockTolerance: 0,
  ttl: { AccessToken: lifetime, ClientCredentials: lifetime },
  issueRefreshToken: (_ctx, client) => client.grantTypeAllowed("refresh_token"),
  rotateRefreshToken: options.rotateRefreshTokens,
  expiresWithSession: () => false,
  findAccount(_ctx, sub) {
    if (state.disabled.has(sub)) return undefined;
    return { accountId: sub, claims: () => ({ sub, name: sub, email: `${sub}@example.com`, email_verified: true }) };
  },
  renderError(ctx, error) {
    ctx.body = error;
  },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    deviceFlow: { enabled: true },
    introspection: { enabled: true },
    revocation: { enabled: true },
    registration: { enabled: options.registration },
    dPoP: {
      enabled: options.dpop,
      nonceSecret: options.dpopNonces ? randomBytes(32) : undefined,
      requireNonce: () => options.dpopNonces,
    },
    resourceIndicators: {
      enabled: options.resourceIndicators,
      getResourceServerInfo: (_ctx, resource) => ({
        scope: options.scopes.join(" "),
        accessTokenFormat: "jwt",
        ...state.resources.get(resource),
      }),
    },
  },
});
provider.on("server_error", (_ctx, error) => console.error(error));

// RFC 8693, for this provider's own JWT access tokens.
async function exchangeToken(ctx) {
  const { client, params } = ctx.oidc;
  if (params.subject_token_type !== ACCESS_TOKEN_TYPE || !params.resource) throw new errors.InvalidRequest("unsupported");
  const [header, payload, signature = ""] = params.subject_token.split(".");
  if (!verify("sha256", Buffer.from(`${header}.${payload}`), privateKey, Buffer.from(signature, "base64url"))) {
    throw new errors.InvalidRequest("invalid subject_token");
  }
  const { sub } = JSON.parse(Buffer.from(payload, "base64url"));
  if (state.disabled.has(sub)) throw new errors.InvalidGrant("disabled account");

  const token = new provider.AccessToken({ accountId: sub, client, scope: params.scope });
  token.resourceServer = new provider.ResourceServer(params.resource, { scope: params.scope, accessTokenFormat: "jwt" });
  ctx.body = {
    access_token: await token.save(),
    issued_token_type: ACCESS_TOKEN_TYPE,
    token_type: "Bearer",
    expires_in: token.expiration,
  };
}
provider.registerGrantType("urn:ietf:params:oauth:grant-type:token-exchange", exchangeToken, [
  "subject_token",
  "subject_token_type",
  "requested_token_type",
  "resource",
  "scope",
]);

const controls = {
  addClient: (client) => provider.Client.adapter.upsert(client.client_id, client),
  configureResource(resource, format, seconds) {
    state.resources.set(resource, { accessTokenFormat: format, accessTokenTTL: seconds ?? undefined });
  },
  logInAs(account) {
    state.account = account;
  },
  disable(account) {
    state.disabled.add(account);
  },
  requests: (route) => state.requests.filter((request) => request.route === route),
  reset() {
    state = initialState();
  },
};

// Logs the user in, then grants every requested scope.
async function interact({ prompt, params, session, grantId }) {
  const accountId = session?.accountId ?? params.login_hint ?? state.account;
  if (!accountId || state.disabled.has(accountId)) return { error: "access_denied" };
  if (prompt.name === "login") return { login: { accountId } };

  const grant = grantId
    ? await provider.Grant.find(grantId)
    : new provider.Grant({ accountId, clientId: params.client_id });
  const { missingOIDCScope, missingResourceScopes = {} } = prompt.details;
  if (missingOIDCScope) grant.addOIDCScope(missingOIDCScope.join(" "));
  for (const [resource, scopes] of Object.entries(missingResourceScopes)) {
    grant.addResourceScope(resource, scopes.join(" "));
  }
  return { consent: { grantId: await grant.save() } };
}

provider.use(async (ctx, next) => {
  const [, section, name] = ctx.path.split("/");
  if (section === "control") {
    ctx.body = JSON.stringify((await controls[name](...(await json(ctx.req)))) ?? null);
  } else if (section === "interaction") {
    const result = await interact(await provider.interactionDetails(ctx.req, ctx.res));
    ctx.redirect(await provider.interactionResult(ctx.req, ctx.res, result));
  } else {
    await next();
    const { headers, status, body: response } = ctx;
    state.requests.push({ route: ctx.oidc?.route, params: ctx.oidc?.body ?? ctx.query, headers, status, response });
  }
});

provider.listen(options.port, "127.0.0.1");
