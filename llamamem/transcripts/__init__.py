"""Replay: reads what other programs logged, then stores it or runs it again.

A file passes through these in order:

    input_files         folders, archives and encodings, to text or rows
    transcript_reader   chooses a shape for each file, and a user for each conversation
    shapes/, formats/   find the conversations, and turn messages into OpenAI chat dicts
    conversations       checks and dates the messages
    replay, rerun       store them, or send them through the agent
"""
