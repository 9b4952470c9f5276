import pytest

from tff_adaptive.runs.loop import logged_epsilon


@pytest.mark.parametrize(("planned", "excess"), [(1, 0), (500, 0), (501, 1), (100_000, 199)])
def test_the_logged_epsilon_is_never_low_and_is_computed_at_most_500_times(planned, excess):
    calls = []
    logged = logged_epsilon(lambda rounds: calls.append(rounds) or rounds, planned)
    over = [logged(number) - number for number in range(1, planned + 1)]
    assert (min(over), max(over), over[-1]) == (0, excess, 0) and len(calls) <= 500
