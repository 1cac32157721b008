"""The few shapes that transcripts come in: lists, trees, tables and labelled text.

`rows` reads one record of a list or table, and `logs` gathers such records into conversations.
"""
