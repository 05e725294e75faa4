import json
from pathlib import Path

import pytest

import samestep as ss

CASES = json.loads((Path(__file__).parents[1] / "data/curriculum_cases.json").read_text())["cases"]
RAMP = {"total_curriculum_step": 20, "difficulty_step": 8}
LINEAR = {"min_difficulty": 8, "max_difficulty": 64, "schedule_type": "fixed_linear", "schedule_config": RAMP}


def course(schedule):
    return [schedule.difficulty(step) for step in range(1, 31)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_difficulties_are_deepspeeds(case):
    schedule = ss.Schedule.from_config(case["config"])
    assert [schedule.difficulty(step) for step in case["steps"]] == case["difficulty"]


def test_the_constructors_match_their_configs():
    root = {**LINEAR, "schedule_type": "fixed_root", "schedule_config": {**RAMP, "root_degree": 3}}
    assert course(ss.Schedule.linear(8, 64, steps=20, multiple_of=8)) == course(
        ss.Schedule.from_config(LINEAR)
    )
    cubic = ss.Schedule.root(8, 64, steps=20, degree=3, multiple_of=8)
    assert course(cubic) == course(ss.Schedule.from_config(root))
    assert course(ss.Schedule.discrete([1, 5, 9], until=[2, 3]))[:5] == [1, 1, 5, 9, 9]


def test_a_custom_schedule_stays_at_its_maximum_once_there():
    schedule = ss.Schedule.from_config({**LINEAR, "schedule_type": "custom"}, lambda step: 8 + step % 4 * 20)
    assert schedule.difficulty(4) == 64
    assert course(schedule)[:5] == [28, 48, 64, 64, 64]


def test_steps_count_from_one():
    with pytest.raises(ValueError, match="at least 1, not 0"):
        ss.Schedule.from_config(LINEAR).difficulty(0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_dificulty": 3}, "key 'max_dificulty'. Did you mean 'max_difficulty'"),
        ({"schedule_type": "linear"}, "Did you mean 'fixed_linear'"),
        ({"schedule_config": {"total_steps": 5}}, "'schedule_config.total_steps'.*total_curriculum_step"),
        ({"schedule_config": {**RAMP, "difficulty_step": 0}}, "difficulty_step must be at least 1"),
        ({"schedule_config": None}, "schedule_config must be a mapping"),
        ({"schedule_type": "fixed_root"}, "lacks the key 'schedule_config.root_degree'"),
        ({"schedule_type": "custom"}, "needs a function of the step"),
        ({"min_difficulty": 65}, "min_difficulty is 65, above max_difficulty"),
        ({"min_difficulty": "8"}, "min_difficulty must be a whole number"),
        (
            {
                "schedule_type": "fixed_discrete",
                "schedule_config": {"difficulty": [8, 9], "max_step": [1, 2]},
            },
            "max_step has 2 values",
        ),
    ],
)
def test_a_config_error_names_its_key(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ss.Schedule.from_config({**LINEAR, **changes})
