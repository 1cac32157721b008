"""What each ranking signal is worth, in log odds."""

# Printed by scripts/fit_ranking.py, from the conversations that docs/recall.md names.
FITTED = {
    "match": 1.78,
    "overlap": -1.07,
    "whole_message": 2.86,
    "next_to_match": 1.11,
    "near_match": 1.37,
    "same_conversation": 1.74,
    "answers_match": 1.21,
    "speaker": 2.46,
    "date": 3.96,
    "tells_when": 1.53,
    "tells_which": 0.39,
    "preference": 1.57,
    "first_person": 0.47,
    "second_person": -2.39,
    "opens_session": 0.85,
    "long_message": -1.13,
    "said_then": 0.87,
    "tells_amount": 0.99,
    "meaning_over_words": 1.23,
    "about_oneself": 0.77,
}
# Those conversations have too few such cases to fit on, or none against which to weigh them. The
# everyday tests hold these in place.
CHOSEN = {"identifier": 3.0, "correction": 1.5, "summary": 3.0, "outcome": 5.0, "last_outcome": 3.5}

WEIGHTS = FITTED | CHOSEN
