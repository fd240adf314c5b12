"""Secure aggregation for an app on Flower's Message API: a client mod and a wrapper for its strategy."""

import securefed.transport.flower  # noqa: F401 (it names the remedy if Flower is missing)
from securefed.flower.mod import SecureMod
from securefed.flower.strategy import SecureStrategy

__all__ = ["SecureMod", "SecureStrategy"]
