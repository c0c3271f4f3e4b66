"""These tests cover `hybridlink inspect` and `hybridlink report`, and open their pages in a real browser."""

import html
import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from eval.interpret.inspector import view
from eval.reports.pages import write_page
from hybridlink.episode import Episode, Observation, Prompt, Text, Thought
from hybridlink.model.messages import to_messages
from hybridlink.model.reading import ThoughtReader
from tests.support.tiny import EIGHT, ROOT, write_rows

MARKUP = '"></span></p><script>document.title = "ran"</script><img src=x onerror="document.title = \'ran\'">$\\bad{$'


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Open a file at a phone's width. It must fit, ask for nothing else, and log no error."""
    page, trouble = browser.new_page(offline=True, viewport={"width": 360, "height": 800}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    yield lambda path: (page.goto(path.as_uri()), page)[1]
    assert page.title() != "ran" and not trouble and page.evaluate("document.documentElement.scrollWidth") == 360
    page.close()


def test_the_terminal_view_reads_each_step_and_searches_thoughts(cli, dense, trained, eight):
    printed = cli("inspect", "--model", dense, "--task", "math", "--data", eight, "--search", "ADD 7 plus")
    assert printed.count("Question:") == 1 and "' add 7'" in printed and "' plus 8'" in printed and "[right;" in printed
    printed = cli("inspect", "--model", trained, EIGHT[0]["question"], "--span.max-steps", 3, "--budget", 60)
    assert "' add'" in printed and "exit: max_steps" in printed and "capped span" in printed
    assert "either questions, or --task" in cli("inspect", "--model", dense, ok=False)


def test_the_page_shows_the_readings_and_searches_across_episodes(cli, dense, eight, tmp_path, visit):
    cli("inspect", "--model", dense, "--task", "math", "--data", eight, "--html", tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    assert page.get_by_role("status").inner_text() == "8 of 8 episodes"
    page.get_by_role("searchbox").fill("Add 9 plus")
    assert page.get_by_role("status").inner_text() == "1 of 8 episodes"
    assert page.locator(".step:visible").all_text_contents() == [" add 9", " plus 3", " check it again"]
    page.locator("summary:visible").first.click()
    assert page.locator("tr:visible").count() == 3


def test_markup_from_models_tools_and_users_stays_text_and_faults_are_flagged(model, tmp_path, visit):
    renderer = model.renderer
    vectors = model.embed_chunks(
        [[token] for token in renderer.encode("<b>x")] + [renderer.encode("12345678")]
    ).detach()
    segments = [
        renderer.prompt(MARKUP, None),
        renderer.text(renderer.encode(MARKUP)),
        renderer.observation(MARKUP, "python"),
    ]
    episode = Episode([*segments, Thought(vectors, "cut")], "loop")
    write_page(
        tmp_path / "a.html",
        "inspect.html",
        title=MARKUP,
        views=[view(MARKUP, episode, "", ThoughtReader(model), renderer)],
    )
    page = visit(tmp_path / "a.html")
    assert page.locator("h1, h2, .text").all_text_contents() == [MARKUP] * 3
    assert MARKUP in page.locator(".result").text_content() and "<b>x" in page.locator(".reply").text_content()
    assert (page.locator("script").count(), page.locator("img, b").count()) == (1, 0)
    assert page.locator(".flag").all_text_contents() == ["loop", "capped span", "unreadable step"]
    assert page.locator(".step.unreadable").count() == 1


def test_a_report_draws_sft_rl_and_the_evaluation(cli, dense, eight, tmp_path, visit):
    shutil.copytree(dense.parent, tmp_path / "sft")
    cli("eval", "--model", dense, "--task", "math", "--data", eight, "--out", tmp_path / "eval")
    summary = json.loads((tmp_path / "eval" / "summary.json").read_text())
    summary["results"][0]["method"] = MARKUP
    (tmp_path / "eval" / "summary.json").write_text(json.dumps(summary))
    step = {"reward": 0.5, "loss": 0.1, "latent_steps": 3, "forward_passes": 40, "tool_calls": 1, "logprob_gap": 1e-6}
    step |= {"reward_of_mine": 1, "entropy": 0.3, "groups": 4, "zero_variance_groups": 3}
    metrics = write_rows(
        tmp_path / "metrics.jsonl", [{"step": 0, "eval_accuracy": 0.25}, step | {"step": 1, "eval_accuracy": 0.5}]
    )
    metrics.write_text(metrics.read_text() + '{"step": 3, "rew')  # The run is still writing.
    cli("report", tmp_path)
    page = visit(tmp_path / "report.html")
    assert page.locator("figure h2").all_text_contents() == [
        *("Accuracy against forward passes (math)", "SFT loss (sft)", "Reward", "Reward functions", "Accuracy"),
        *("RL loss", "Entropy", "Groups without advantage", "Latent share of KV positions"),
        *("Forward passes per episode", "Tool calls per episode", "Log-prob gap"),
    ]
    assert all(page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)"))
    assert page.locator("td").nth(2).text_content() == MARKUP and not page.locator("script").count()
    score, *training = page.locator("#summary li").all_text_contents()
    assert "scores 100.0% over 8 problems" in score and training == [
        "In RL, validation accuracy went from 25.0% to 50.0%.",
        "At the end of RL, 3 of 4 groups had equal rewards, and so no advantage.",
    ]
    metrics.write_text("[]\n")
    assert "metrics.jsonl, line 1" in cli("report", tmp_path, ok=False)
    assert "no metrics.jsonl" in cli("report", tmp_path / "none", ok=False)


def test_an_rl_report_shows_whole_conversations_with_thoughts_that_were_cut_off_and_no_tool_result(cli, tmp_path):
    def sample(step, reward):
        first = [Prompt([], "Hi"), Text([], "<think><latent>"), Thought(ids=[1], readings=("look",))]
        call = [Text([], "</think>"), Observation([], "<result>private</result>", "find"), Text([], "Found.")]
        second = [Prompt([], "More"), Text([], "<think><latent>"), Thought(None, "cut", [1], readings=("again",))]
        episode = Episode([*first, *call, *second], "budget")
        more = {"messages": to_messages(episode), "thoughts": episode.thoughts}
        return episode.record() | more | {"step": step, "reward": reward}

    write_rows(tmp_path / "samples.jsonl", [sample(1, 9), sample(2, 1), sample(2, 2), sample(2, None), sample(2, 0)])
    write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "reward": 9}, {"step": 2, "reward": 1}])
    cli("report", tmp_path, "--episodes", 2)
    page = html.unescape((tmp_path / "report.html").read_text())
    assert re.findall(r"step 2: reward (\d)", page) == ["2", "0"] and "the reward went from 9.00 to 1.00" in page
    said = "User: Hi\nThinking: <latent>[1 steps]look</latent>\nCall: find {}\nTool: …\nAssistant: Found.\n"
    assert f"{said}User: More\nThinking: <latent>[1 steps]again" in page and "private" not in page


def test_a_report_names_no_local_path_leaves_out_stale_results_and_replaces_no_other_file(
    cli, dense, trained, eight, tmp_path
):
    run = tmp_path / "private-client" / "run"
    model = shutil.copytree(dense, run / "final")
    task = ["--model", model, "--task", "math", "--data", eight, "--max-samples", 2, "--out", run / "eval"]
    cli("eval", *task)
    cli("audit", *task, "--swap-only")
    cli("report", run)
    page = (run / "report.html").read_text()
    assert "100.0%" in page and "Audit (run/final" in page and "private-client" not in page
    shutil.copy(trained / "model.safetensors", model)
    cli("report", run)
    page = (run / "report.html").read_text()
    assert "100.0%" not in page and "Audit (" not in page and "that checkpoint has changed" in page
    (notes := tmp_path / "notes.html").write_text("mine")
    assert "exists" in cli("report", run, "--out", notes, ok=False) and notes.read_text() == "mine"


def test_a_report_pairs_results_shows_audits_and_saves_figures_under_the_users_names(
    cli, dense, eight, tmp_path, visit
):
    task = ["--model", dense, "--task", "math", "--data", eight, "--python.sandbox", "monty"]
    cli("eval", *task, "--budget", 5, "--out", tmp_path / "budget=5")
    cli("eval", *task, "--out", tmp_path / "whole")
    audit = json.loads((ROOT / "tests/samples/v1/run/eval/audit.json").read_text())
    (tmp_path / "audit.json").write_text(json.dumps(audit))
    groups = [{"lengths": [low, 4], "n": 2, "accuracy": dict.fromkeys(audit["results"], 1 / low)} for low in (1, 4)]
    by_length = {"model": str(dense), "by_chain_length": {"measure": "steps", "groups": groups}}
    (tmp_path / "whole" / "audit.json").write_text(json.dumps(audit | by_length))
    names = ["--name", f"budget=5={MARKUP}", "--name", "whole=full"]
    cli("report", tmp_path, *names, "--against", "full", "--figures", tmp_path / "out", "--figure-format", "png")
    page = visit(tmp_path / "report.html")
    paired = page.locator("article", has_text="Paired comparison with full").locator("td").all_text_contents()
    assert paired[:2] == [f"{MARKUP} (hybrid)", "8"] and paired[2].startswith("-100.0")
    summary = page.locator("#summary").text_content()
    assert f"{MARKUP} (hybrid) scores 100.0 points lower than full (hybrid), in " in summary
    assert "In the audit (full, math), the thoughts" in summary
    assert "print(1+2)</python><result>…</result>" in page.locator(".episode").first.text_content()
    old, new = (
        page.locator("article:not(#summary)", has_text=f"Audit ({name}, math)") for name in (audit["model"], "full")
    )
    assert "Are the thoughts used?" in old.inner_text() and old.locator("table").count() == 1
    assert new.locator("table").last.locator("td").all_text_contents()[6:9] == ["4", "2", "25.0%"]
    saved = sorted((tmp_path / "out").iterdir())
    assert [path.stem for path in saved] == [
        *("accuracy-against-forward-passes-math", "accuracy-by-chain-length-full-math"),
        *("audit-full-math", "audit-run-final-math", "change-from-full-math"),
    ]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in saved)
    with page.expect_download() as download:
        page.get_by_role("link", name="Save as SVG").first.click()
    assert download.value.suggested_filename == f"{saved[0].stem}.svg" and "<svg" in download.value.path().read_text()
    cli("report", tmp_path / "budget=5", tmp_path / "whole", "--out", both := tmp_path / "both.html", "--episodes", 0)
    assert "points higher than" in both.read_text() and "Episode (" not in both.read_text()
    assert "did you mean 'whole'" in cli("report", tmp_path, "--name", "hole=x", ok=False)
    assert "--against: no result" in cli("report", tmp_path, "--against", "full", ok=False)
    (tmp_path / "audit.json").write_text('{"format_version": 1}')
    assert "audit.json: not the result of an audit" in cli("report", tmp_path, ok=False)
