import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpguard.crypto import Sealer, Secret, SecretError, UnsealError
from tests.support.secret import FIRST_SECRET, SECOND_SECRET

sealer = Sealer(Secret(FIRST_SECRET), "tests")


@given(st.text(), st.lists(st.none() | st.text()))
def test_seal_text_round_trips(text, context):
    assert sealer.unseal_text(sealer.seal_text(text, context), context) == text


def test_seal_starts_with_version_and_hides_plaintext():
    sealed = sealer.seal(b"plain words")
    assert sealed[0] == 1
    assert b"plain words" not in sealed


def test_unseal_rejects_any_flipped_bit_or_truncation():
    sealed = sealer.seal(b"value")
    for bit in range(8 * len(sealed)):
        with pytest.raises(UnsealError):
            sealer.unseal((int.from_bytes(sealed) ^ 1 << bit).to_bytes(len(sealed)))
    for length in range(len(sealed)):
        with pytest.raises(UnsealError):
            sealer.unseal(sealed[:length])


@pytest.mark.parametrize("context", [(), ("a",), ("ab", ""), ("", "ab"), ("b", "a"), ("a", "b", None), ('a","b',)])
def test_unseal_rejects_other_context(context):
    with pytest.raises(UnsealError):
        sealer.unseal(sealer.seal(b"value", ("a", "b")), context)


@pytest.mark.parametrize(
    "other_sealer", [Sealer(Secret(SECOND_SECRET), "tests"), Sealer(Secret(FIRST_SECRET), "other")]
)
def test_unseal_rejects_other_secret_or_purpose(other_sealer):
    with pytest.raises(UnsealError):
        other_sealer.unseal(sealer.seal(b"value"))


def test_sealer_with_rotated_secrets_seals_with_first_and_unseals_with_all():
    rotated_sealer = Sealer(Secret(f"{SECOND_SECRET}, {FIRST_SECRET}"), "tests")
    assert rotated_sealer.unseal(sealer.seal(b"old")) == b"old"
    assert Sealer(Secret(SECOND_SECRET), "tests").unseal(rotated_sealer.seal(b"new")) == b"new"


def test_unseal_rejects_expired_value(time_machine):
    time_machine.move_to(1000, tick=False)
    expiring, permanent = sealer.seal(b"value", ttl=60), sealer.seal(b"value")
    time_machine.move_to(1060)
    assert sealer.unseal(expiring) == b"value"
    time_machine.move_to(1061)
    with pytest.raises(UnsealError):
        sealer.unseal(expiring)
    time_machine.move_to(2**33)
    assert sealer.unseal(permanent) == b"value"


def test_unseal_text_rejects_non_canonical_base64():
    text = sealer.seal_text("abc")
    same_bytes = text[:-1] + chr(ord(text[-1]) + 1)
    for variant in same_bytes, f"{text}=", f" {text}", f"{text[:5]}\n{text[5:]}", f"{text}é":
        with pytest.raises(UnsealError):
            sealer.unseal_text(variant)


def test_unseal_text_rejects_standard_base64_alphabet():
    text = sealer.seal_text("x" * 1000)
    for variant in text.replace("-", "+"), text.replace("_", "/"):
        assert variant != text
        with pytest.raises(UnsealError):
            sealer.unseal_text(variant)


@given(st.text())
def test_unseal_text_rejects_arbitrary_text(text):
    with pytest.raises(UnsealError):
        sealer.unseal_text(text)


@pytest.mark.parametrize("text", ["", ",", "hunter2", f"{FIRST_SECRET},hunter2"])
def test_secret_too_short_is_rejected_without_disclosure(text):
    with pytest.raises(SecretError, match="32 characters") as error:
        Secret(text)
    assert "hunter2" not in str(error.value)
