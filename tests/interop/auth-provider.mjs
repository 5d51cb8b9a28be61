// An in-memory OAuth provider for the TypeScript SDK's client, versions 1.x and 2.x.
export const redirectUrl = "http://127.0.0.1:7000/callback";

export function createAuthProvider(clientName, redirectToAuthorization) {
  const storage = {};
  return {
    redirectUrl,
    clientMetadata: { client_name: clientName, redirect_uris: [redirectUrl], token_endpoint_auth_method: "none" },
    clientInformation: () => storage.client,
    saveClientInformation: (client) => void (storage.client = client),
    tokens: () => storage.tokens,
    saveTokens: (tokens) => void (storage.tokens = tokens),
    codeVerifier: () => storage.verifier,
    saveCodeVerifier: (verifier) => void (storage.verifier = verifier),
    discoveryState: () => storage.discovery,
    saveDiscoveryState: (discovery) => void (storage.discovery = discovery),
    redirectToAuthorization,
  };
}
