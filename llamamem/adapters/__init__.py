"""Adapters for other agent frameworks. Each module needs its framework installed."""
