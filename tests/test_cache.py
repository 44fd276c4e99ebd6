from concurrent.futures import ThreadPoolExecutor

from structdrop_fast._cache import LRUCache


def test_it_evicts_by_use_and_not_by_age():
    cache = LRUCache(2)
    cache["old"], cache["idle"] = 1, 2
    assert cache.get("old") == 1
    cache["new"] = 3
    assert (cache.values(), cache.get("idle"), len(cache)) == ([1, 3], None, 2)
    cache.trim(1)
    assert "old" not in cache
    assert (cache.pop("new"), cache.pop("new")) == (3, None)


def test_threads_share_it():
    cache, keys = LRUCache(4), [n * n % 13 for n in range(2000)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda key: cache.get_or_make(key, lambda: -key), keys)) == [-key for key in keys]
    assert len(cache) <= 4
