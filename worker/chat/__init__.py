"""Chats: how messages become a prompt, and how an answer marks its thinking and tool calls."""
