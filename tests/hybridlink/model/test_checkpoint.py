"""A checkpoint loads whole or not at all."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model
from hybridlink.model.links.paper import HybridLink
from rollout import Agent, Rules
from tests.support.tiny import EIGHT, FAMILIES, assert_same_episode, make_base, make_model, make_tokenizer, save


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


def remove(name):
    return lambda folder: (folder / name).unlink()


def edit(name, **changes):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def drop_a_tensor(name):
    return lambda folder: save_file(dict([*load_file(folder / name).items()][1:]), folder / name, {"format": "pt"})


def change_layers(count):
    return edit("config.json", num_hidden_layers=count, layer_types=["full_attention"] * count)


DAMAGE = {
    "cut weights": (cut("model.safetensors"), "cannot be loaded"),
    "cut link": (cut("hybridlink.safetensors"), "hybridlink.safetensors: cannot be loaded"),
    "cut agent_config": (cut("hybridlink.json"), "hybridlink.json: not valid JSON"),
    "cut tokenizer": (cut("tokenizer.json"), "cannot be loaded"),
    "no weights": (remove("model.safetensors"), "cannot be loaded"),
    "no link": (remove("hybridlink.safetensors"), "hybridlink.safetensors: cannot be loaded"),
    "no agent_config": (remove("hybridlink.json"), "hybridlink.json is missing"),
    "no config": (remove("config.json"), "no config.json"),
    "a tensor less": (drop_a_tensor("model.safetensors"), "the weights lack"),
    "a link tensor less": (drop_a_tensor("hybridlink.safetensors"), "Missing key"),
    "another link": (lambda folder: save_file(HybridLink(8).state_dict(), folder / "hybridlink.safetensors"), "size"),
    "another tokenizer": (lambda folder: make_tokenizer().save_pretrained(folder), "the tokenizer lacks"),
    "another width": (edit("config.json", intermediate_size=96), "cannot be loaded"),
    "more layers": (change_layers(3), "the weights lack"),
    "fewer layers": (change_layers(1), "has no place for"),
    "a false tie flag": (edit("config.json", tie_word_embeddings=False), "the weights lack"),
    "a newer format": (edit("hybridlink.json", format_version=99), "upgrade HybridLink"),
    "an unknown link": (edit("hybridlink.json", link="other"), "unknown link"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_parts_that_do_not_fit_are_an_error_and_never_fresh_weights(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message) as error:
        load_model(folder, new_link=True)
    assert str(folder) in str(error.value)


@pytest.fixture
def upstream(folder):
    """This has the layout of the paper's released checkpoints."""
    link = load_file(folder / "hybridlink.safetensors")
    assert {*link} == {f"{a}.{b}" for a in ("proj1", "proj2", "pre_ln", "post_ln") for b in ("weight", "bias")}
    torch.save(link, folder / "adapter.pt")
    (folder / "adapter_config.json").write_text('{"adapter_type": "ln_res_adapter"}')
    for path in folder.glob("hybridlink.*"):
        path.unlink()
    return folder


def test_an_upstream_checkpoint_runs_and_exports(cli, trained, upstream, tmp_path):
    cli("export", "--model", upstream, "--out", tmp_path / "export")
    rules = Rules(span={"min_steps": 2})
    expected, *others = (
        Agent.from_pretrained(path, system_prompt="Be brief.").run(EIGHT[0]["question"], rules=rules)
        for path in (trained, upstream, tmp_path / "export")
    )
    assert expected.latent_steps and not [*(tmp_path / "export").glob("adapter*")]
    for episode in others:
        assert_same_episode(episode, expected, 0)


def test_an_upstream_checkpoint_says_what_it_lacks_and_an_export_can_store_that(cli, upstream, tmp_path, logged):
    load_model(upstream)
    assert "hybridlink import" in logged.text
    cli("export", "--model", upstream, "--out", tmp_path / "out", "--system-prompt", "S", "--tools", "python,search")
    logged.clear()
    stored = load_model(tmp_path / "out").agent_config
    assert (stored.system_prompt, stored.tools, logged.text) == ("S", ("python", "search"), "")


@pytest.mark.parametrize("new_link", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_an_added_token_beyond_the_table_gets_a_row_and_an_ordinary_one_is_refused(tmp_path, tied, new_link):
    folder, tokenizer = make_base(tmp_path / "gemma", "gemma3_text", tied=tied), make_tokenizer()
    ids, stock = torch.arange(5, 12), load_model(folder)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)  # Gemma 3 1B has such a token.
    tokenizer.save_pretrained(folder)
    ours, theirs = (
        side.head.logits(side.hidden(side.embed(ids), [7])) for side in (load_model(folder, new_link=new_link), stock)
    )
    torch.testing.assert_close(ours[:, : len(tokenizer)], torch.cat([theirs, theirs.mean(1, keepdim=True)], 1))
    with pytest.raises(InputError, match="the tokenizer has"):
        load_model(make_base(tmp_path / "short", spare_rows=-5), new_link=new_link)


def test_a_mixture_of_experts_is_saved_under_the_names_of_its_original(tmp_path):
    sizes = FAMILIES["llama"] | {"num_local_experts": 3}
    model = make_model(tmp_path / "base", family="mixtral", **sizes)
    saved = save(model, tmp_path / "saved")
    assert {*load_file(saved / "model.safetensors")} == {*load_file(tmp_path / "base" / "model.safetensors")}
    torch.testing.assert_close(load_model(saved).state_dict(), model.state_dict())


def test_an_upstream_link_is_read_as_tensors_only(upstream, tmp_path):
    class Visitor:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "visited"))

    torch.save({"proj1.weight": Visitor()}, upstream / "adapter.pt")
    with pytest.raises(InputError, match="holds more than tensors"):
        load_model(upstream)
    assert not (tmp_path / "visited").exists()
