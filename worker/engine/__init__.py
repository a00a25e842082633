"""The engine, which works on token ids: the loop that plans a step, runs it and reports it."""
