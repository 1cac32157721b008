"""Other libraries' messages, read as data. None of those libraries is imported.

Each dialect is a module with `recognises(message)` and `translate(message, skipped)`, which
yields OpenAI chat dicts. `engine.add` and `replay` share them.
"""
