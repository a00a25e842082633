"""Text in, text out: what runs on the event loop, in front of the engine."""
