"""The runner: one turn, from the question to its stored reply. `turn.py` is the place to start."""
