import pytest

from tff_adaptive import train


def test_metrics_with_noise_are_released_once_within_the_budget(small, tmp_path):
    result = train(**small | {"rounds": 2}, metrics_share=0.5, output_dir=tmp_path, verbose=False)
    summary = result.summary
    found, stddev = summary["private_test_accuracy"], summary["private_test_accuracy_stddev"]
    assert 7.99 < summary["epsilon"] <= 8 and 0.005 < stddev < 0.03
    assert 1e-6 < abs(found - summary["test_accuracy"]) < 4 * stddev
    assert "private_test_*" in (tmp_path / "privacy.md").read_text()
    again = {"resume": True, "output_dir": tmp_path, "verbose": False}
    assert train(**again).summary["private_test_accuracy"] == found
    with pytest.raises(ValueError, match="cannot change with --metrics_share"):
        train(**again, rounds=3, epsilon=20)
