"""An OpenAI-compatible server over the scheduler. It needs the `server` extra."""
