"""Text generation: a loop over a session, and what that must know of a language model."""
