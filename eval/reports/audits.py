"""This module puts an audit's findings into words and tables, for the terminal and the report."""

from pathlib import Path

from hybridlink.errors import InputError, check_format_version
from hybridlink.utils.files import read_json
from hybridlink.utils.published import public_name
from hybridlink.utils.results import Record, markdown_table

FORMAT_VERSION = 1  # This is the version of audit.json.
CONTROL = "pause control"
BY_LENGTH = ("intact", "swapped", "mean", "removed", CONTROL)  # These are shown, and audit.json has all.


def read_audit(path: Path) -> Record:
    audit = read_json(path)
    check_format_version(audit.get("format_version"), FORMAT_VERSION, path)
    try:
        describe(audit), audit["model"], audit["task"]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: not the result of an audit ({error!r})") from None
    return audit


def intervention_rows(audit: Record) -> list[list[str]]:
    rows = [["thoughts", "accuracy (95% CI)", "change in points (95% CI)"]]
    for name, result in audit["results"].items():
        low, high, least, most = (100 * value for value in (*result["ci95"], *result["change_ci95"]))
        change = "" if name == "intact" else f"{100 * result['change']:+.1f} ({least:+.1f} to {most:+.1f})"
        rows.append([name, f"{result['accuracy']:.1%} ({low:.1f}-{high:.1f})", change])
    return rows


def length_rows(audit: Record) -> list[list[str]]:
    """There are no rows if the audit stores no chain lengths, or if its problems are all of one length."""
    found = audit.get("by_chain_length")
    if not found or len(found["groups"]) < 2:
        return []
    names = [name for name in BY_LENGTH if name in audit["results"]]
    rows = [[found["measure"], "n", *names]]
    for group in found["groups"]:
        lengths = "-".join(map(str, dict.fromkeys(group["lengths"])))
        rows.append([lengths, str(group["n"]), *(f"{group['accuracy'][name]:.1%}" for name in names)])
    return rows


def findings(audit: Record) -> list[str]:
    """Each question is followed by its answer, and by the test that gave it."""
    answers = {key: answer.title() for key, answer in audit["verdicts"].items()}
    lines = [f"{audit['with_thoughts']} of {audit['n']} episodes hold a latent span."]
    if failures := audit.get("failures"):
        lines += [f"The environment or a reward failed in {failures} episodes, which count as the lowest score or 0."]
    lines += [
        f"Are the thoughts used? {answers['used']}. They are if another problem's span (swapped) lowers the score."
    ]
    members = {key.removeprefix("used: "): answer for key, answer in answers.items() if key.startswith("used: ")}
    lines += [f"Are {member}'s used? {answer}." for member, answer in members.items()]
    if needed := answers.get("needed"):
        lines += [f"Are they needed? {needed}. They are if removing them lowers the score."]
    if faithful := answers.get("faithful"):
        lines += [f"Is the reading faithful? {faithful}. It is if it can take the place of thoughts that are used."]
    if audit.get("merged"):
        lines += ["The thoughts are merged from tokens, so their reading is exact and needs no test."]
    if beats := answers.get("beats_pause"):
        lines += [f"Do they beat pause tokens? {beats}. They do if {public_name(audit['control'])} is less accurate."]
    return lines


def describe(audit: Record) -> str:
    width = max(map(len, audit["results"])) + 2
    lines = [f"{name:<{width}}{accuracy:<22}{change}".rstrip() for name, accuracy, change in intervention_rows(audit)]
    if rows := length_rows(audit):
        lines += ["", markdown_table(rows)]
    return "\n".join([*lines, "", *findings(audit)])
