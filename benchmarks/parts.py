"""Both parts of the set together."""

from calibration import operators as calibration
from calibration import right as calibration_right
from calibration import wrong as calibration_wrong
from scoring import operators as scoring
from scoring import right as scoring_right
from scoring import wrong as scoring_wrong

CALIBRATION, SCORING = calibration.OPERATORS, scoring.OPERATORS
OPERATORS = CALIBRATION | SCORING
RIGHT = [*calibration_right.RIGHT, *scoring_right.RIGHT]
WRONG = [*calibration_wrong.WRONG, *scoring_wrong.WRONG]

assert not CALIBRATION.keys() & SCORING.keys()
