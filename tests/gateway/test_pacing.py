from space.gateway.pacing import Bucket


def test_a_bucket_refills_at_its_rate_up_to_its_burst():
    times = iter([0, 0, 0, 0, 1, 100, 100, 100])
    bucket = Bucket(0.5, 2, lambda: next(times))
    assert [bucket.take() for _ in range(7)] == [0, 0, 2, 1, 0, 0, 2]
