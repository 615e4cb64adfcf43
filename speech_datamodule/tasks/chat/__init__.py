"""Conversations, for speech LLMs."""
