"""Widelane's store as a KV connector of vLLM's. docs/vllm.md has the flag."""

from ._connector import WidelaneConnector

__all__ = ["WidelaneConnector"]
