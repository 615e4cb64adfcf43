import numpy as np

from speech_datamodule.corpus.headers import Headers
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.job import Job


def test_a_job_reads_headers_only_if_the_cached_ones_are_absent_or_damaged(tmp_path):
    asked, cache = [], Cache(tmp_path / "cache")
    headers = Headers(
        lambda index: asked.append(index) or (index, 0, 8000, index, 1), np.arange(1, 4), cache, "key", "Reading"
    )
    assert cache.find("headers", "key", ".npy", ".seen") is None and not cache.folder.exists()
    for _ in range(2):
        headers.read_together(Job())
        assert asked == [1, 2, 3]

    cache.find("headers", "key", ".npy", ".seen").write_bytes(b"damaged")
    assert cache.find("headers", "key", ".npy", ".seen") is None
    headers.read_together(Job())
    assert asked == [1, 2, 3] * 2 and headers.load()[0].tolist() == [[index, 0, 8000] for index in (1, 2, 3)]
