"""`hybridlink import` takes the paper's released checkpoints and data by their Hub ids."""

import json

import pytest
import torch
from safetensors.torch import load_file

from hybridlink.model.checkpoint import load_model
from tests.hybridlink.data.test_hub_data import DataSets
from tests.support import mock_hub
from tests.support.tiny import EIGHT, hybridlink, make_model, save, write_rows

SEARCH = {"assistant": "<search>jam</search>", "tool": "search", "tool_result": "<result>Page 1: Jam.</result>"}
ROWS = [
    EIGHT[0] | {"system": "Be brief."},
    EIGHT[1] | {"system": "Use tools."},
    {"system": "Use tools.", "question": "Jam?", "rounds": [SEARCH, {"assistant": "Yes."}]},
]


class ModelsAndDataSets(DataSets):
    def route(self):
        return super().route() if "/datasets/" in self.path else mock_hub.Handler.route(self)

    on_tree = mock_hub.Handler.on_tree
    do_GET = do_HEAD = route


@pytest.mark.slow
def test_one_command_imports_a_released_checkpoint_with_its_prompt_and_tools(tmp_path):
    model = make_model(tmp_path / "base")
    folder = save(model, tmp_path / "released")
    torch.save(load_file(folder / "hybridlink.safetensors"), folder / "adapter.pt")
    files = {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith("hybridlink")}
    files["adapter_config.json"] = json.dumps({"adapter_type": "ln_res_adapter"}).encode()
    data = {"train.jsonl": write_rows(tmp_path / "train.jsonl", ROWS).read_bytes()}
    with mock_hub.mock_hub(tmp_path / "home") as hub:
        hub.RequestHandlerClass = ModelsAndDataSets
        hub.repositories["togethercomputer/HybridAgent-8B-Agentic"] = mock_hub.Repository(False, files)
        hub.repositories["togethercomputer/HybridAgent-HybridSFT-v1"] = mock_hub.Repository(False, data)
        hybridlink(
            "import", "--model", "togethercomputer/HybridAgent-8B-Agentic", "--out", tmp_path / "out", env=hub.env
        )
    imported = load_model(tmp_path / "out")
    assert (imported.agent_config.system_prompt, imported.agent_config.tools) == ("Use tools.", ("python", "search"))
    torch.testing.assert_close(imported.state_dict(), model.state_dict())


def test_data_without_a_system_prompt_is_refused_before_the_model_is_fetched(cli, tmp_path):
    data = write_rows(tmp_path / "train.jsonl", EIGHT)
    assert "no row has a `system`" in cli("import", "--model", "a/b", "--data", data, "--out", tmp_path / "o", ok=False)
