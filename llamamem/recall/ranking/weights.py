"""What each ranking signal is worth, in log odds."""

# Printed by scripts/fit_ranking.py, from the conversations that docs/measuring-recall.md names.
FITTED = {
    "match": 1.79,
    "overlap": -1.06,
    "whole_message": 2.85,
    "next_to_match": 1.12,
    "near_match": 1.36,
    "same_conversation": 1.73,
    "answers_match": 1.2,
    "speaker": 2.46,
    "date": 3.92,
    "tells_when": 1.58,
    "tells_which": 0.39,
    "preference": 1.57,
    "first_person": 0.46,
    "second_person": -2.41,
    "opens_session": 0.85,
    "long_message": -1.13,
    "said_then": 0.88,
    "tells_amount": 0.98,
    "meaning_over_words": 1.23,
    "about_oneself": 0.77,
}
# Those conversations have too few such cases to fit on, or none against which to weigh them. The
# everyday tests hold these in place.
CHOSEN = {"identifier": 3.0, "correction": 1.5, "summary": 3.0, "outcome": 5.0, "last_outcome": 3.5}

WEIGHTS = FITTED | CHOSEN
