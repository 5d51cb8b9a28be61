"""Stall checks: each measures the longest event loop iteration during one request that is within the limits."""
