"""Worker processes, memory budgets, decoder slots and counters."""
