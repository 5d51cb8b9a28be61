import pytest

from mcpguard.oauth.urls import (
    build_resource_metadata_url,
    canonicalize_resource,
    is_loopback,
    split_url,
    validate_secure_url,
)


@pytest.mark.parametrize(
    ("other_url", "is_same"),
    [
        ("HTTPS://A.test:443/mcp/", True),
        ("https://a.test/mcp//", False),
        ("https://a.test/MCP", False),
        ("https://a.test/mcp?tenant=2", False),
        ("https://a.test/mcp#part", False),
        ("https://a.test:80/mcp", False),
        ("http://a.test/mcp", False),
        ("https://user@a.test/mcp", False),
        ("https://a.test/m\tcp", False),
    ],
)
def test_canonicalize_resource_normalizes_only_host_case_default_port_and_one_slash(other_url, is_same):
    assert (canonicalize_resource(other_url) == canonicalize_resource("https://a.test/mcp")) is is_same


def test_is_loopback_accepts_only_loopback_hosts():
    hosts = ["localhost", "127.0.0.2:80", "[::1]:80", "localhost.a.test", "127.0.0.1.a.test", "0.0.0.0", "[::2]"]
    assert [host for host in hosts if is_loopback(f"http://{host}/")] == hosts[:3]


@pytest.mark.parametrize("host", ["a.test[::1]", "[::1].a.test", "[::1%25a]", "a.test:0", "a.test:65536", ""])
def test_split_url_rejects_ambiguous_host(host):
    with pytest.raises(ValueError):
        split_url(f"http://{host}/")


@pytest.mark.parametrize(("path", "suffix"), [("", ""), ("/", ""), ("/a/mcp/", "/a/mcp"), ("/mcp?b=1", "/mcp?b=1")])
def test_resource_metadata_url_appends_path_and_query(path, suffix):
    well_known_url = "https://a.test/.well-known/oauth-protected-resource"
    assert build_resource_metadata_url(f"https://a.test{path}") == well_known_url + suffix


def test_validate_secure_url_rejects_missing_host():
    with pytest.raises(ValueError, match="and a host"):
        validate_secure_url("https:///mcp")
