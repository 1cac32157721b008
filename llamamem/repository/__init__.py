"""The one way to the store: typed records, expiry, the erasure fence and tenants."""
