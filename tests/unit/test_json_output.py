"""What `--json` prints is JSON that a strict parser takes."""

import json
import math

from kogen.cli.options import print_json


def test_numbers_that_json_lacks_are_null_at_any_depth(capsys):
    print_json({"error": math.nan, "trials": [{"ratio": math.inf}, (1.5, -math.inf)]})
    assert json.loads(capsys.readouterr().out) == {"error": None, "trials": [{"ratio": None}, [1.5, None]]}
