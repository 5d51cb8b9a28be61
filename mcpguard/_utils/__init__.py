"""General-purpose building blocks that know nothing about MCP or OAuth."""
