import itertools

from tff_adaptive.secagg import sharing


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    secret = sharing.new_secret()
    shares = list(enumerate(sharing.split(secret, threshold=3, count=6)))
    for size in range(1, 7):
        for chosen in itertools.combinations(shares, size):
            assert (sharing.combine(dict(chosen)) == secret) == (size >= 3)


def test_a_polynomial_worked_by_hand():
    # 7 + 2x + x^2 at x = 1, 3 and 4.
    shares = {0: 10, 2: 22, 3: 31}
    secret = sharing.combine({number: y.to_bytes(16, "little") for number, y in shares.items()})
    assert int.from_bytes(secret, "little") == 7
