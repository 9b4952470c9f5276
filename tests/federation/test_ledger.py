import math

import dp_accounting
import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.federation.budget import UNBOUNDED, curve_of
from tff_adaptive.federation.ledger import ROUNDS, Ledger, Step
from tff_adaptive.federation.messages import Reason, Refusal
from tff_adaptive.privacy.accounting import Charge
from tff_adaptive.privacy.plan import PrivacyPlan


def gaussian(noise):
    return curve_of(Charge((dp_accounting.GaussianDpEvent(noise),)))


def spend(ledger, run, cost, number=1):
    step = Step(run, ROUNDS, number)
    ledger.record(step, "request", ledger.admit(cost, 100), cost, b"answer", b"kept")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.sqlite"


@pytest.mark.parametrize(
    "more",
    [{}, {"noise_at": "distributed", "secure_aggregation": True, "max_dropout_fraction": 0.25}],
)
def test_a_budget_pays_for_a_run_of_that_epsilon_and_no_more(path, more):
    plan = PrivacyPlan.for_silos(
        [200] * 4, rounds=5, batch_size=40, epsilon=3.0, accountant="rdp", real_sites=True, **more
    )
    cost = curve_of(plan.charge(1))
    with Ledger.opened(path, 3.0, None) as ledger:
        under = ledger.admit({order: 5 * each for order, each in cost.items()}, 200)
        for number in range(1, 6):
            ledger.record(Step("run", ROUNDS, number), "request", under, cost, b"")
        assert 2.99 < ledger.account().spent <= 3
        with pytest.raises(Refusal, match=r"--budget is 3"):
            ledger.record(Step("run", ROUNDS, 6), "request", under, cost, b"")
        assert ledger.last("run", ROUNDS) == 5


def test_runs_add_up_at_the_order_of_the_first_even_across_restarts(path):
    with Ledger.opened(path, 2.0, 1e-6) as ledger:
        spend(ledger, "first", gaussian(10.0))
        order = ledger.admit(gaussian(100.0), 100).order
    with Ledger.opened(path, 2.0, None) as ledger:
        spend(ledger, "second", gaussian(4.0))
        with pytest.raises(Refusal) as refusal:
            spend(ledger, "third", gaussian(3.0))
    divergence = order / 2 * (10.0**-2 + 4.0**-2)
    by_hand = divergence + math.log(1 - 1 / order) - math.log(1e-6 * order) / (order - 1)
    account = Ledger.account_in(path)
    assert account.spent == pytest.approx(by_hand, abs=1e-4) and account.spent >= by_hand
    assert [run[0] for run in account.runs] == ["first", "second"]
    assert refusal.value.reason is Reason.BUDGET
    with pytest.raises(UserError, match="cannot replace 1e-06"), Ledger.opened(path, 2.0, 1e-3):
        pass
    with (
        pytest.raises(UserError, match="for --privacy_unit=example"),
        Ledger.opened(path, 2, None, "patient"),
    ):
        pass


def test_no_budget_is_left_after_a_run_without_noise(path):
    with Ledger.opened(path, None, None) as ledger:
        spend(ledger, "open", UNBOUNDED)
    with Ledger.opened(path, 100.0, None) as ledger, pytest.raises(Refusal, match="unbounded"):
        ledger.admit(gaussian(100.0), 100)


def test_a_charge_that_pays_from_delta_is_never_admitted(path):
    charge = Charge((dp_accounting.GaussianDpEvent(100.0),), delta=1e-9)
    with Ledger.opened(path, 100.0, None) as ledger, pytest.raises(Refusal):
        ledger.admit(curve_of(charge), 100)


def test_a_round_has_one_answer_and_one_set_of_survivors(path):
    with Ledger.opened(path, 10.0, None) as ledger:
        spend(ledger, "run", gaussian(10.0), 1)
        spend(ledger, "run", gaussian(10.0), 3)
        ledger.confirm(Step("run", ROUNDS, 3), ["a", "b"])
        secret = ledger.secret
    with Ledger.opened(path, 10.0, None) as ledger:
        assert (ledger.secret, ledger.kept("run")) == (secret, b"kept")
        assert ledger.answer(Step("run", ROUNDS, 3), "request") == b"answer"
        assert ledger.answer(Step("run", ROUNDS, 4), "request") is None
        for number, request in [(3, "another model"), (2, "request"), (1, "request")]:
            with pytest.raises(Refusal):
                ledger.answer(Step("run", ROUNDS, number), request)
        ledger.confirm(Step("run", ROUNDS, 3), ["a", "b"])
        with pytest.raises(Refusal, match="other survivors"):
            ledger.confirm(Step("run", ROUNDS, 3), ["a", "b", "c"])


def test_each_ledger_has_its_own_secret_and_one_process(path, tmp_path):
    with Ledger.opened(path, 1.0, None) as one, Ledger.opened(tmp_path / "b", 1.0, None) as other:
        assert one.secret != other.secret and len(one.secret) == 32
        assert not path.stat().st_mode & 0o077
        with pytest.raises(UserError, match="Another site"), Ledger.opened(path, 1.0, None):
            pass


def test_a_damaged_ledger_is_not_replaced(path):
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(UserError, match="Do not delete it"), Ledger.opened(path, 1.0, None):
        pass
    assert path.read_bytes() == b"not a database" * 100
