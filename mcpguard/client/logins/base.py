"""The interface of login methods, and `StoredOnly`."""

from abc import ABC, abstractmethod

from ...oauth.errors import OAuthError
from ..authorization_params import AuthorizationParams
from ..session import OAuthSession
from ..session_manager import AUTHORIZATION_CODE_GRANT, SessionManager


class LoginMethod(ABC):
    """A method of obtaining the first token of a session."""

    grant_type = AUTHORIZATION_CODE_GRANT
    """Sessions of different grant types are stored separately."""
    redirect_uri = ""
    """The URI that receives the authorization response, or empty if there is none."""
    timeout: float = 0
    """Maximum time, in seconds, that `log_in` waits for the user."""

    @abstractmethod
    async def log_in(self, manager: SessionManager, params: AuthorizationParams) -> OAuthSession:
        """Obtain and store a session for `params` through `manager`, or raise `OAuthError`."""


class StoredOnly(LoginMethod):
    """Use and refresh the tokens of an earlier browser login, and never start a login.

    A request that needs a login raises `OAuthError` with the reason `login_required`. Its message contains the
    `mcpguard login` command to run.
    """

    async def log_in(self, manager: SessionManager, params: AuthorizationParams) -> OAuthSession:
        command = manager.config.format_login_command(params.metadata.issuer, params.scopes)
        raise OAuthError("login_required", f"A login is required. Run: {command}")
