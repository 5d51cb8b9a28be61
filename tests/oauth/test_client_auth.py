import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from mcpguard.client import OAuthClient
from tests.support.mock_oauth import ISSUER


def generate_pem(curve):
    return ec.generate_private_key(curve).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"auth_method": "tls_client_auth"}, "must be one of"),
        ({"auth_method": "private_key_jwt"}, "needs a private_key"),
        ({"private_key": generate_pem(ec.SECP256K1())}, "must be an RSA"),
    ],
    ids=["method", "no key", "curve"],
)
def test_oauth_client_invalid_credentials_raise_value_error(options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        OAuthClient(issuer=ISSUER, id="machine", **options)


@pytest.mark.parametrize(
    ("method", "field"), [("private_key_jwt", "client_assertion"), ("client_secret_post", "client_secret")]
)
async def test_oauth_client_uses_configured_auth_method(mock_oauth, create_machine_auth, method, field):
    client = OAuthClient(
        issuer=ISSUER, id="machine", auth_method=method, secret="s", private_key=generate_pem(ec.SECP256R1())
    )
    await mock_oauth.post(create_machine_auth(client=client))
    assert mock_oauth.get_forms()[0].keys() & {"client_assertion", "client_secret"} == {field}


def test_oauth_client_repr_omits_credentials():
    client = OAuthClient(issuer=ISSUER, id="machine", secret="secret-value", private_key=generate_pem(ec.SECP256R1()))
    assert "secret-value" not in repr(client) and "PRIVATE KEY" not in repr(client)
