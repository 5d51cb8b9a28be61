import jwt
import pytest
from joserfc.jwk import ECKey, OKPKey, RSAKey

from mcpguard.oauth.dpop import compute_thumbprint, compute_token_hash, normalize_target_uri
from mcpguard.oauth.dpop_signer import DPoPSigner, generate_key

URL = "https://mcp.example.com/mcp"


def decode_claims(proof):
    return jwt.decode(proof, jwt.PyJWK(jwt.get_unverified_header(proof)["jwk"]), ["ES256"])


@pytest.mark.parametrize("key_class", [ECKey, OKPKey, RSAKey])
def test_thumbprint_of_public_key_matches_joserfc(key_class):
    key = key_class.generate_key()
    assert compute_thumbprint(key.as_dict(private=False, kid="ignored")) == key.thumbprint()


def test_thumbprint_of_rfc_9449_example_key_matches_jkt():
    coordinates = {
        "x": "l8tFrhx-34tV3hRICRDY9zCkDlpBhF42UQUfWVAWBFs",
        "y": "9VE4jf_Ok_o64zbTTlcuNJajHmt6v9TDVrU0CdvGRDA",
    }
    jwk = {"kty": "EC", "crv": "P-256"} | coordinates
    assert compute_thumbprint(jwk) == "0ZcOCORZNYy-DWpqq30jZyJGHTN0d2HglBV3uiguA4I"


@pytest.mark.parametrize("jwk", [{}, {"kty": "oct", "k": "a"}, {"kty": []}, {"kty": "RSA", "e": "AQAB", "n": 1}])
def test_thumbprint_of_unsupported_key_raises_value_error(jwk):
    with pytest.raises(ValueError, match="not an EC"):
        compute_thumbprint(jwk)


def test_target_uri_is_normalized():
    assert normalize_target_uri("HTTPS://MCP.example.com:443/mcp?a=b c#d") == URL
    assert normalize_target_uri("https://mcp.example.com") == "https://mcp.example.com/"


def test_proof_verifies_with_embedded_public_key():
    signer = DPoPSigner(generate_key())
    proof = signer.create_proof("POST", f"{URL}?query", "token")
    header = jwt.get_unverified_header(proof)
    assert (header["typ"], compute_thumbprint(header["jwk"])) == ("dpop+jwt", signer.thumbprint)
    assert "d" not in header["jwk"]
    assert decode_claims(proof).items() >= {"htm": "POST", "htu": URL, "ath": compute_token_hash("token")}.items()
    assert decode_claims(proof)["jti"] != decode_claims(signer.create_proof("POST", URL, "token"))["jti"]


def test_proof_nonce_is_sent_only_to_issuing_server():
    signer = DPoPSigner(generate_key())
    signer.record_nonce(URL, {"dpop-nonce": "n"}, "token")
    assert decode_claims(signer.create_proof("POST", URL, "token"))["nonce"] == "n"
    assert "nonce" not in decode_claims(signer.create_proof("POST", "https://mcp.example.com/token"))
    assert "nonce" not in decode_claims(signer.create_proof("POST", "https://other.example.com/mcp", "token"))
