"""The limits of confirmations in every protocol version."""

CONFIRMATION_TTL = 300
"""The time that a user has to respond to a prompt, in seconds."""
RECORD_TTL = CONFIRMATION_TTL + 60
"""Lifetime of a confirmation's record, in seconds. The margin allows for clock skew between replicas."""
MAX_USERS = 10_000
"""The capacity of each record table."""
MAX_PENDING_PER_USER = 32
"""Maximum number of one user's legacy calls that wait for confirmation at the same time."""
