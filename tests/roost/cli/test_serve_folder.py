"""`roost serve FOLDER`, with a real engine."""

import shutil

from tests.support.running import Roost
from tests.support.standins import write_projector


def test_a_folder_is_served_with_its_projector_and_despite_a_bad_file(tmp_path, tiny):
    (tmp_path / "shelf/seeing").mkdir(parents=True)
    for name in ("plain.gguf", "seeing/seeing-Q8_0.gguf"):
        shutil.copy(tiny, tmp_path / "shelf" / name)
    write_projector(tmp_path / "shelf/seeing/mmproj-F16.gguf", side=224, width=64, ffn=64)
    (tmp_path / "shelf/bad.gguf").write_text("<html>")
    roost = Roost(tmp_path, {}, env={"CUDA_VISIBLE_DEVICES": ""})
    roost.config = "shelf"
    with roost:
        assert [m.id for m in roost.openai.models.list()] == ["bad", "plain", "seeing-Q8_0"]
        for name in ("plain", "seeing-Q8_0"):
            assert roost.chat(name).choices
            (log,) = roost.client.logs(name, 1000)["logs"]
            assert ("mmproj-F16.gguf" in log["text"]) == (name != "plain")
        assert "web page" in roost.command("list", "--url", roost.url).stdout
