import socket

import pytest


@pytest.fixture(autouse=True)
def isolate_frameworks(isolate_environment, monkeypatch):
    """A framework that bypassed the server would fail here, before it reached a provider."""

    def reject_lookup(host, *args, **kwargs):
        raise AssertionError(f"a test tried to resolve {host!r}")

    monkeypatch.setattr(socket, "getaddrinfo", reject_lookup)
    # Each HTTP client would load these certificates when it is created.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
