"""The modules of `megatron.core.datasets`."""
