"""Correction of a face's roll, from a tilted head to an upside-down image.

YuNet responds to a face at any angle, but always places the landmarks nearly upright. Its score is
highest when the face is upright in the input, so the roll is found by rotating the input.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from serving.faces.close_ups import CloseUp, detect_close_ups, score_quarter_turns
from serving.faces.yunet import Detection, RunDetector
from serving.media.decoding import DecodedImage

# A face that is rotated by more than 45 degrees in the input rarely scores this high.
_UPRIGHT_SCORE = 0.9
# In pixels. A smaller face is too small to identify at any angle.
_MIN_SIZE = 32

# The landmarks show less than half of the roll. A landmark roll below the limit is left alone.
_ROLL_GAIN = 2.3
_MAX_LANDMARK_ROLL = 6
_MAX_RESIDUAL_ROLL = 4
_MAX_CLOSE_UP_COUNT = 3
# A lower score is not evidence of a face at a nearby angle.
_MIN_EVIDENCE_SCORE = 0.6
# The score at which a quarter turn is worth a close-up, and the score that the close-up must reach.
_MIN_QUADRANT_SCORE = 0.72
_MIN_ROTATED_SCORE = 0.86
# A tile and a close-up of the same face differ by up to this much.
_SCORE_TOLERANCE = 0.02


class OrientationQuery(NamedTuple):
    decoded: DecodedImage
    detection: Detection
    is_accepted: bool  # False for a candidate that failed as an upright face
    searches_diagonals: bool


def is_upright(detection: Detection) -> bool:
    """Return whether the face was certainly within 45 degrees of upright in its input."""
    return detection.score >= _UPRIGHT_SCORE


def correct_orientations(
    queries: Sequence[OrientationQuery], run_detector: RunDetector
) -> list[Detection | None]:
    """Return each face as detected at its own roll, or None if nothing was learned about it."""
    results: list[Detection | None] = [None] * len(queries)
    min_scores = [
        detection.score - _SCORE_TOLERANCE if is_accepted else _MIN_ROTATED_SCORE
        for _, detection, is_accepted, _ in queries
    ]

    def try_angles(angles: dict[int, float], min_score: float) -> None:
        close_ups = {i: CloseUp(*queries[i][:2], angle) for i, angle in angles.items()}
        for index, detection in _converge_on_roll(close_ups, run_detector).items():
            if detection.score >= max(min_score, min_scores[index]):
                results[index] = detection

    def get_best(index: int) -> Detection:
        return results[index] or queries[index].detection

    # A tilt of up to about 50 degrees shows in the landmarks.
    tilts = {
        index: angle
        for index, (_, detection, _, _) in enumerate(queries)
        if detection.score >= _MIN_EVIDENCE_SCORE
        and detection.size >= _MIN_SIZE
        and (angle := _estimate_roll(detection, _MAX_LANDMARK_ROLL)) != detection.view_angle
    }
    try_angles(tilts, 0)
    # The four quarter turns, and then the four diagonals between them.
    doubtful = [i for i, query in enumerate(queries) if query.detection.size >= _MIN_SIZE]
    for offset in (0, 45):
        doubtful = [index for index in doubtful if not is_upright(get_best(index))]
        close_ups = [
            CloseUp(*queries[i][:2], queries[i].detection.view_angle + offset) for i in doubtful
        ]
        turns, undecided = {}, []
        all_scores = score_quarter_turns(close_ups, run_detector)
        for index, scores in zip(doubtful, all_scores, strict=True):
            query, best_score = queries[index], scores.max()
            min_scores[index] = get_best(index).score
            if query.is_accepted and not offset:
                results[index] = replace(get_best(index), coarse_score=float(scores[0]))
            angle = offset + 90 * int(scores.argmax())
            if best_score >= _MIN_QUADRANT_SCORE and (angle or not query.is_accepted):
                turns[index] = query.detection.view_angle + angle
            is_likely_face = (
                query.is_accepted or min(best_score, query.detection.score) >= _MIN_EVIDENCE_SCORE
            )
            if query.searches_diagonals and is_likely_face and scores[0] < _MIN_ROTATED_SCORE:
                undecided.append(index)
        try_angles(turns, _MIN_ROTATED_SCORE)
        doubtful = undecided
    return results


def _estimate_roll(detection: Detection, max_landmark_roll: float) -> float:
    roll = detection.measure_landmark_roll()
    return detection.view_angle + (_ROLL_GAIN * roll if abs(roll) > max_landmark_roll else 0)


def _converge_on_roll(
    pending: dict[int, CloseUp], run_detector: RunDetector
) -> dict[int, Detection]:
    """Rotate each close-up until its landmarks are upright, and return the last detections."""
    results: dict[int, Detection] = {}
    for _ in range(_MAX_CLOSE_UP_COUNT):
        close_ups, pending = pending, {}
        detections = detect_close_ups(list(close_ups.values()), _MIN_EVIDENCE_SCORE, run_detector)
        for (index, close_up), detection in zip(close_ups.items(), detections, strict=True):
            previous_score = results[index].score if index in results else 0
            if detection and detection.score >= previous_score - _SCORE_TOLERANCE:
                results[index] = detection
                angle = _estimate_roll(detection, _MAX_RESIDUAL_ROLL)
                # A weak candidate's box is imprecise, so its close-up can be badly scaled.
                is_misframed = not 0.8 < detection.size / close_up.candidate.size < 1.25
                if angle != detection.view_angle or is_misframed:
                    pending[index] = CloseUp(close_up.decoded, detection, angle)
    return results
