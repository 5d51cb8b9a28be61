"""The token endpoint (RFC 6749 §3.2) and the revocation endpoint (RFC 7009)."""

from typing import Any

from authlib.oauth2.rfc6749 import InvalidGrantError, InvalidRequestError, InvalidScopeError, UnsupportedTokenTypeError

from .access_policy import AccessPolicy
from .access_tokens import AccessTokenSigner, get_grant_id, limit_claims_size
from .clients import AUTH_METHODS, BrokerClient, ClientRegistry
from .errors import add_log_detail
from .grants import CODE_TTL, Grant, GrantStore
from .keys import BrokerKeys, compute_digest
from .refresh import GrantEnded, GrantRefresher, RefreshResult
from .request_validation import (
    AuthorizationCode,
    AuthorizationRequest,
    OAuthRequest,
    RefreshToken,
    TokenRequestValidator,
)
from .step_up import StepUpTracker


class TokenService:
    """Issue, redeem and revoke single-use authorization codes and rotating refresh tokens."""

    def __init__(
        self,
        *,
        resource: str,
        clients: ClientRegistry,
        access_policy: AccessPolicy,
        refresher: GrantRefresher,
        step_ups: StepUpTracker,
        grants: GrantStore,
        signer: AccessTokenSigner,
        keys: BrokerKeys,
    ) -> None:
        self._resource = resource
        self._access_policy = access_policy
        self._refresher = refresher
        self._step_ups = step_ups
        self._grants = grants
        self._signer = signer
        self._code_sealer = keys.create_sealer(AuthorizationCode, "code")
        self._refresh_token_sealer = keys.create_sealer(RefreshToken, "refresh token")
        self._validator = TokenRequestValidator(resource, clients, self._code_sealer, self._refresh_token_sealer)

    async def issue_code(self, authorization: AuthorizationRequest, grant: Grant) -> tuple[str, str]:
        """Store `grant` as pending, and return its ID and the authorization code that activates it."""
        last_data_loss_time = await self._grants.get_last_data_loss_time()
        code = AuthorizationCode(
            grant_id=await self._grants.save_pending_grant(grant),
            client_digest=authorization.client_digest,
            redirect_uri=authorization.redirect_uri if authorization.has_explicit_redirect_uri else None,
            code_challenge=authorization.code_challenge,
            last_data_loss_time=last_data_loss_time,
        )
        return code.grant_id, self._code_sealer.seal(code, ttl=CODE_TTL)

    async def issue_tokens(self, request: OAuthRequest) -> dict[str, Any]:
        """Redeem the code or refresh token in `request`, and return the token response (RFC 6749 §5.1).

        Raises:
            OAuth2Error: The request is invalid, or the grant has ended.
        """
        # Unknown scopes are ignored, as at the authorization endpoint. Authlib would reject them in a refresh.
        request = request.replace_params(scope=" ".join(self._access_policy.filter_known_scopes(request.payload.scope)))
        client, credential = self._validator.validate_request(await self._add_missing_client_id(request))
        if credential is None:
            return self._issue_machine_token(client, request.payload.scope)
        if isinstance(credential, AuthorizationCode):
            grant, unsaved = await self._redeem_code(credential, client), None
            scopes = grant.user.scopes
        else:
            grant, unsaved = await self._redeem_refresh_token(credential)
            scopes = self._narrow_scopes(grant, request.payload.scope)
        claims = limit_claims_size(grant.user.claims) | {"sub": grant.user.subject, "sid": credential.grant_id}
        refresh_token = RefreshToken(
            credential.grant_id, credential.client_digest, grant.generation, grant.scopes, unsaved
        )
        # The store last confirmed the grant when it was locked. A later revocation must apply to this access token.
        issued_at = unsaved.locked_at if unsaved else None
        response = self._build_token_response(claims, client.id, client.name or grant.client_name, scopes, issued_at)
        return response | {"refresh_token": self._refresh_token_sealer.seal(refresh_token)}

    async def revoke_token(self, request: OAuthRequest) -> None:
        """Revoke the grant of the access token or refresh token in `request`. An unknown token is not an error.

        Raises:
            OAuth2Error: Client authentication failed, or `token` is missing or belongs to another client.
        """
        client = self._validator.authenticate_client(request, AUTH_METHODS, "revocation")
        token = request.params.get("token")
        if token is None:
            raise InvalidRequestError("Missing 'token' in request.")
        grant_id: str | None
        if refresh_token := self._refresh_token_sealer.unseal(token):
            grant_id, client_digest = refresh_token.grant_id, refresh_token.client_digest
        elif claims := self._signer.decode_signed_claims(token):
            grant_id, client_digest = get_grant_id(claims), compute_digest(claims["client_id"])
        else:
            return
        if client_digest != compute_digest(client.id):
            raise InvalidGrantError("The token was issued to another client.")
        if grant_id is None:
            raise UnsupportedTokenTypeError("A client_credentials token has no grant to revoke.", status_code=400)
        await self._grants.revoke_grant(grant_id)

    def _narrow_scopes(self, grant: Grant, scope: str | None) -> tuple[str, ...]:
        """Return the user's scopes that a refresh with the `scope` parameter requests; by default, all of them."""
        requested_scopes = self._access_policy.get_requested_scopes(scope) if scope else grant.scopes
        return tuple(name for name in grant.user.scopes if name in requested_scopes)

    async def _add_missing_client_id(self, request: OAuthRequest) -> OAuthRequest:
        """Identify the client by its refresh token, as OAuth 2.1 allows. One with a secret must still send that."""
        if "client_id" in request.params or request.has_authorization_header:
            return request
        token = self._refresh_token_sealer.unseal(request.params.get("refresh_token", ""))
        if token is None:
            return request
        if stored := await self._grants.get_grant(token.grant_id):
            return request.replace_params(client_id=stored.grant.client_id)
        raise InvalidGrantError("The grant has expired or was revoked. Log in again.")

    async def _redeem_code(self, code: AuthorizationCode, client: BrokerClient) -> Grant:
        if grant := await self._grants.activate_grant(code.grant_id, client.id, code.last_data_loss_time):
            return grant
        # Either of the two clients that presented the code may have stolen it (RFC 6749 §4.1.2).
        await self._grants.revoke_grant(code.grant_id)
        raise InvalidGrantError("The code was used before or revoked, or the store has lost data. Log in again.")

    async def _redeem_refresh_token(self, token: RefreshToken) -> RefreshResult:
        await self._step_ups.check_refresh(token.grant_id)
        try:
            return await self._refresher.redeem_refresh_token(token.grant_id, token.generation, token.unsaved_refresh)
        except GrantEnded as error:
            raise add_log_detail(InvalidGrantError(str(error)), error.log_detail) from None

    def _issue_machine_token(self, client: BrokerClient, scope: str | None) -> dict[str, Any]:
        assert client.settings is not None
        scopes = self._access_policy.get_machine_scopes(client.settings.scopes, scope)
        if scopes is None:
            error = InvalidScopeError("The policy does not assign all of the requested scopes to this client.")
            raise add_log_detail(error, f"client {client.id}, scope {scope}")
        return self._build_token_response({"sub": client.settings.subject}, client.id, client.name, scopes)

    def _build_token_response(
        self,
        claims: dict[str, Any],
        client_id: str,
        client_name: str,
        scopes: tuple[str, ...],
        issued_at: float | None = None,
    ) -> dict[str, Any]:
        scope_field = {"scope": " ".join(scopes)} if scopes else {}
        name_field = {"client_name": client_name} if client_name else {}
        claims = claims | {"aud": self._resource, "client_id": client_id} | name_field | scope_field
        access_token = self._signer.sign_token(claims, issued_at)
        return {"access_token": access_token, "token_type": "Bearer", "expires_in": self._signer.lifetime} | scope_field
