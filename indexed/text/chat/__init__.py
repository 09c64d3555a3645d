"""Conversations: their messages, their text under a chat template, and what the assistant says in it."""
