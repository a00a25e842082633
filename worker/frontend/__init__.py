"""The front end, which runs on the event loop: it tokenizes prompts and detokenizes answers."""
