import prometheus_client

from workergate_router.teams.counters import _BUCKETS_S, Histogram


def samples(metric):
    (family,) = metric.collect()
    return sorted(
        (each.name, sorted(each.labels.items()), each.value)
        for each in family.samples
        if not each.name.endswith("_created")
    )


def test_the_histogram_gives_the_samples_of_the_librarys_own():
    ours = Histogram("wait_seconds", "", ("model", "key"))
    theirs = prometheus_client.Histogram(
        "wait_seconds", "", ("model", "key"), registry=None, buckets=_BUCKETS_S
    )

    for key, seconds in [("red", 0), ("red", 0.025), ("blue", 1), ("red", 1.01), ("red", 601)]:
        ours.observe(("a", key), seconds)
        theirs.labels("a", key).observe(seconds)

    assert samples(ours) == samples(theirs)
