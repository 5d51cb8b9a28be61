"""A load test on loopback, with mixed traffic, invalid requests, a key rotation and an issuer outage."""
