"""The manual agrees with the code."""

import re

import pytest

from docs.write_reference import PAGE, SECTIONS, page
from hybridlink.config.flags import keys_of
from tests.support.tiny import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = "hybridlink|hybridlink_compress|rollout|rewards|tools|eval|tests|benchmarks|configs|examples|docs"


def test_every_setting_has_a_description():
    assert [key for _, schema, _ in SECTIONS for key, field in keys_of(schema) if not field.description] == []


def test_the_reference_is_that_of_the_code():
    assert PAGE.read_text() == page(), "run `make reference`"


@pytest.mark.parametrize(("command", "key"), [("sft", "stages.self_conditioned.link_lr"), ("rl", "data.N.budget")])
def test_the_training_commands_list_their_keys(cli, command, key):
    assert re.search(rf"^  {key}\n      \S", cli(command, "--help"), re.MULTILINE)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_paths_lead_somewhere():
    broken = []
    for path in PAGES:
        text = path.read_text()
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {file}#{anchor}")
        named = re.findall(rf"`((?:{FOLDERS})/[\w/.-]+\.(?:py|yaml|md|mk))`", text)
        broken += [f"{path.name}: {name}" for name in named if not (ROOT / name).exists()]
    assert broken == []
