"""Self-signed certificates."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificate(path, host):
    """Write a PEM file with a key and its certificate for `host`."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.IPAddress(ip_address(host)) if host[-1].isdigit() else x509.DNSName(host)
    name, now, day = x509.Name.from_rfc4514_string(f"CN={host}"), datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private_key)
    return path


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The path of a PEM file with a key and a self-signed certificate for localhost."""
    return write_certificate(tmp_path_factory.mktemp("tls") / "localhost.pem", "localhost")
