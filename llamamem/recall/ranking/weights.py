"""What each ranking signal is worth, in log odds."""

# Printed by scripts/fit_ranking.py, from the conversations that docs/recall.md names.
FITTED = {
    "match": 1.54,
    "overlap": -0.92,
    "whole_message": 2.85,
    "next_to_match": 1.18,
    "near_match": 1.36,
    "same_conversation": 2.08,
    "answers_match": 1.28,
    "speaker": 2.43,
    "date": 4.12,
    "tells_when": 1.65,
    "tells_which": 0.4,
    "preference": 1.61,
    "first_person": 0.77,
    "second_person": -1.71,
    "opens_session": 0.65,
    "long_message": -1.1,
    "said_then": 2.0,
    "outcome": 2.0,
    "last_outcome": 3.0,
}
# Those conversations have too few such cases to fit on. The everyday tests hold these in place.
CHOSEN = {"identifier": 3.0, "correction": 1.5, "summary": 3.0}

WEIGHTS = FITTED | CHOSEN
