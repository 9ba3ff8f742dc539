"""The entry point in `vllm.general_plugins`."""

import contextlib


def register() -> None:
    """Lets a flag name the connector without its module. Nothing more is loaded until one does."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # vLLM may load its plug-ins more than once, and refuses a name that it knows.
    with contextlib.suppress(ValueError):
        KVConnectorFactory.register_connector(
            "WidelaneConnector", "widelane.vllm", "WidelaneConnector"
        )
