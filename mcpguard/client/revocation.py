"""Decide when to revoke the tokens that a new login replaces. This module does no I/O."""

import msgspec

from .session import OAuthSession

MAX_REPLACED_SESSIONS = 100


class ReplacedSessions(msgspec.Struct, frozen=True):
    """The stored sessions that later logins replaced, oldest first. A logout revokes their tokens."""

    sessions: tuple[OAuthSession, ...] = ()


def needs_revocation(session: OAuthSession) -> bool:
    """Return whether `session` may have a valid token that its issuer can revoke."""
    may_be_valid = session.refresh_token is not None or not session.is_expired
    return may_be_valid and session.params.metadata.revocation_endpoint is not None


def has_separate_grant(replaced: OAuthSession, current: OAuthSession) -> bool:
    """Return whether revoking the tokens of `replaced` cannot invalidate those of `current`.

    An issuer may revoke the whole grant along with a token (RFC 7009 §2.1), and many keep one grant for each user and
    client. Preregistered clients may even share one, as those of a Google project do.
    """
    if replaced.issuer != current.issuer:
        return True
    if replaced.client.id != current.client.id:
        return replaced.has_dynamic_client or current.has_dynamic_client
    return replaced.identity.differs_from(current.identity)
