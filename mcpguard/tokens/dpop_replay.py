"""Replay detection for DPoP proofs (RFC 9449 §11.1)."""

from ..oauth.principal import Principal
from ..stores import Store, StoreError
from ..stores.user_records import QuotaExceeded, ReplayCache, ReplayDetected
from ..wire.errors import Reason, ServiceUnavailable, TooManyRequests
from .claims import LEEWAY
from .dpop import MAX_PROOF_AGE, InvalidProof, ValidatedProof

CAPACITY = 200_000
RECORDS_PER_SUBJECT = 32

# A proof's `iat` may be `LEEWAY` ahead of this clock, and another replica's clock may be `LEEWAY` behind it.
_RECORD_TTL = MAX_PROOF_AGE + 2 * LEEWAY


class ProofReplayCache:
    """Accept each proof once among all processes that share `store`."""

    def __init__(self, store: Store) -> None:
        self._proofs = ReplayCache(store, "dpop", capacity=CAPACITY, ttl=_RECORD_TTL, shard_count=RECORDS_PER_SUBJECT)

    async def consume_proof(self, proof: ValidatedProof, principal: Principal) -> None:
        """Record `proof` as used.

        Raises:
            InvalidProof: The proof was already used.
            TooManyRequests: The subject of `principal` has exceeded its quota.
            ServiceUnavailable: The store is unavailable, or may have lost the record of the proof.
        """
        nonce = f"{proof.key_thumbprint} {proof.id}".encode()
        try:
            await self._proofs.consume_nonce(principal, nonce, created_at=proof.issued_at - LEEWAY)
        except ReplayDetected:
            message = "The proof's jti was already used; create a new proof for each request."
            raise InvalidProof(Reason.PROOF_REPLAYED, message) from None
        except QuotaExceeded:
            message = "This subject has sent too many DPoP proofs."
            raise TooManyRequests(Reason.TOO_MANY_PROOFS, message, retry_after=5) from None
        except StoreError as error:
            message = "Replay detection for the proof is temporarily unavailable."
            raise ServiceUnavailable(
                Reason.REPLAY_CHECK_FAILED, message, retry_after=1, log_fields={"error": str(error)}
            ) from None
