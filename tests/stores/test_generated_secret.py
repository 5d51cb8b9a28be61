"""Generated secrets, with which a store seals its values."""

import pytest

from mcpguard.crypto import Sealer, Secret, UnsealError


def test_generated_secrets_are_distinct():
    sealed = Sealer(Secret.generate(), "tests").seal(b"value")
    with pytest.raises(UnsealError):
        Sealer(Secret.generate(), "tests").unseal(sealed)
