import pytest

from mcpguard.oauth.resource_metadata import get_resource_metadata_urls, is_within_resource


@pytest.mark.parametrize(
    ("resource", "url", "expected"),
    [
        ("https://a.test/mcp", "https://a.test/mcp", True),
        ("https://A.test:443/mcp/", "https://a.test/mcp", True),
        ("https://a.test", "https://a.test/mcp?tenant=1", True),
        ("https://a.test/mcp", "https://a.test/mcp2", False),
        ("https://a.test/mcp", "https://a.test/", False),
        ("https://a.test/mcp", "http://a.test/mcp", False),
        ("https://a.test/mcp", "https://a.test:8443/mcp", False),
        ("https://a.test/mcp", "https://a.test/mcp/%2e%2e/other", False),
        ("https://a.test/mcp?tenant=1", "https://a.test/mcp?tenant=2", False),
        ("api://orders", "https://a.test/mcp", False),
    ],
)
def test_is_within_resource_compares_origin_path_and_query(resource, url, expected):
    assert is_within_resource(resource, url) is expected


def test_resource_metadata_urls_list_path_before_root():
    root = "https://a.test/.well-known/oauth-protected-resource"
    assert get_resource_metadata_urls("https://a.test/public/mcp") == [f"{root}/public/mcp", root]


def test_is_within_resource_rejects_backslash_traversal():
    assert not is_within_resource("https://mcp.test/a", "https://mcp.test/a/..%5Cb")
