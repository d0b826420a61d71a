"""Engine logs are bounded, pruned, and free of prompts."""

from serve_apps.engines.process import log
from serve_apps.engines.process.log import EngineLog, prune_logs


def test_a_serving_engine_is_quoted_only_in_known_phrases(tmp_path):
    engine_log = EngineLog(tmp_path / "e.log", ["out of memory"])
    engine_log.feed(b"loading \xff\nunfinished")
    engine_log.seal()
    engine_log.feed(b"bad body: my secret\nsecret: out of ")
    engine_log.feed(b"memory secret\n/src/ggml-cpu.c:123: secret\n")
    assert engine_log.tail == "out of memory\nggml-cpu.c:123"
    assert (tmp_path / "e.log").read_text() == f"loading \ufffd\nunfinished\n{engine_log.tail}\n"


def test_a_flood_leaves_a_bounded_file_and_the_latest_lines(tmp_path):
    engine_log = EngineLog(tmp_path / "e.log", [])
    for _ in range(100):
        engine_log.feed(b"x" * 50_000 + b"line\n" * 5_000)
    engine_log.feed(b"last words\n")
    assert (tmp_path / "e.log").stat().st_size == log.MAX_FILE_BYTES
    assert engine_log.tail.endswith("last words")
    assert len(engine_log.tail) < 1000


def test_only_old_engine_logs_are_pruned(tmp_path):
    (tmp_path / "ray.log").touch()
    for number in range(log.MAX_FILES + 1):
        (tmp_path / f"engine-{number}.log").touch()
    prune_logs(tmp_path)
    assert (tmp_path / "ray.log").exists()
    assert 0 < len(list(tmp_path.glob("engine-*"))) < log.MAX_FILES
