"""Writing follows the umask, names the path on a full disk, and copes with a reader that leaves."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from hybridlink.utils.files import append_jsonl, new_folder, partial_name, write_json
from tests.support.tiny import ROOT


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
def test_weights_get_the_mode_of_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        with new_folder(tmp_path / "final") as folder:
            save_file({"weight": torch.ones(1)}, folder / "model.safetensors")
    finally:
        os.umask(before)
    assert (tmp_path / "final" / "model.safetensors").stat().st_mode & 0o777 == 0o666 & ~umask


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_names_the_path(tmp_path):
    for path in (tmp_path / "metrics.jsonl", partial_name(tmp_path / "run.json")):
        path.symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left on device: .*metrics\.jsonl"):
        append_jsonl(tmp_path / "metrics.jsonl", [{}])
    with pytest.raises(OSError, match=r"No space left on device: .*run\.json"):
        write_json(tmp_path / "run.json", {})
    with pytest.raises(OSError, match=r"No space left on device: .*step-2"), new_folder(tmp_path / "step-2") as folder:
        (folder / "config.json").symlink_to("/dev/full")
        (folder / "config.json").write_text("{}")


def test_a_reader_that_leaves_ends_a_listing_quietly_and_a_job_with_an_error(tmp_path):
    def status(*words):
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "w") as gone:
            command = [sys.executable, "-u", "-m", "hybridlink", "data", "generate", "-n", "2", *map(str, words)]
            return subprocess.run(command, stdout=gone, stderr=gone if words else None, cwd=ROOT).returncode

    assert status() == 0
    assert status("--out", tmp_path / "out.jsonl") != 0 and not (tmp_path / "out.jsonl").exists()
