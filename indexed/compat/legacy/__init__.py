"""The modules of the older `megatron.data`."""
