"""The wheel installs on its own and runs in a user's folder."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.tiny import EIGHT, ROOT, read_lines

pytestmark = pytest.mark.slow
TOOLS = '''
def stock(item: str) -> int:
    """Says how many of an item are in stock."""
    return len(item)
'''
REWARDS = "def brief(forward_passes): return 1 / forward_passes"
RECIPE = """
extends: configs/rl/demo.yaml
model: runs/sft
output: runs/rl
data: {path: problems.csv}
steps: 1
prompts_per_step: 2
system_prompt: Be brief.
plugins: {functions: tools.py:stock}
reward: {functions: rewards.py:brief}
"""


def run(*command, cwd=None):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Make an environment with the wheel. It borrows this one's libraries, but not its link to the checkout."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("MONTY_BIN", f"{sysconfig.get_path('scripts')}/monty")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path / "dist", cwd=ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *(tmp_path / "dist").iterdir())
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "env"


def test_the_wheel_trains_evaluates_and_exports_in_a_folder_with_its_own_tools_and_rewards(
    installed, lookahead, eight, tmp_path
):
    home = tmp_path / "home"
    home.mkdir()
    shutil.copy(eight, home / "trajectories.jsonl")
    problems = "question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in EIGHT)
    for name, text in {"tools.py": TOOLS, "rewards.py": REWARDS, "rl.yaml": RECIPE, "problems.csv": problems}.items():
        (home / name).write_text(text)

    def hybridlink(line, *more):
        return run(installed / "bin" / "hybridlink", *line.split(), *more, cwd=home)

    assert str(installed) in hybridlink("doctor")
    gentle = {"epochs": 1, "lr": 1e-6}
    stages = {
        "format_activation": gentle,
        "hybridlink_activation": gentle,
        "self_conditioned": gentle | {"link_lr": 1e-6},
    }
    own = ["--model", lookahead, "--stages", json.dumps(stages), "--system-prompt", "Be brief."]
    own += ["--span.max-steps", 20, "--tokens-per-thought", 4, "--text-share", 0]  # That model was trained with these.
    hybridlink("sft --config configs/sft/demo.yaml --data trajectories.jsonl --output runs/sft", *own)
    hybridlink("rl --config rl.yaml")
    assert read_lines(home / "runs" / "rl" / "metrics.jsonl")[0]["reward_of_brief"] > 0
    hybridlink(
        "eval --model runs/rl --task math --data problems.csv --out runs/rl/eval --plugins.functions tools.py:stock"
    )
    (result,) = json.loads((home / "runs" / "rl" / "eval" / "summary.json").read_text())["results"]
    assert result["accuracy"] > 0.5 and result["tools"] == ["python", "stock"]
    hybridlink("report runs/rl")
    hybridlink("export --model runs/rl --out exported")
    assert (home / "exported" / "README.md").exists()
