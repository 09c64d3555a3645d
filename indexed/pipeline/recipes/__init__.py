"""The rules that turn records into ids: Megatron's for text, one for conversations, and Yuan's."""
