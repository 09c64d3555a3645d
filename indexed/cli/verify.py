"""`indexed verify`."""

import argparse
import shlex
from collections.abc import Iterable
from dataclasses import asdict

from indexed.audit.verifying.findings import KNOWN_CORRUPTIONS, Finding, Kind
from indexed.audit.verifying.verify import VerifyReport, verify
from indexed.audit.wording import counted
from indexed.cli.spelling import respelled
from indexed.cli.terminal import say, say_json, staged_progress
from indexed.cli.tokenizer_flags import (
    TOKENIZER_ALIASES,
    add_tokenizer_flags,
    names_a_tokenizer,
    tokenizer_from_flags,
)
from indexed.format.discovery import find_remains, unfinished_jobs, without_masks

FLAG_ALIASES = TOKENIZER_ALIASES


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Ids must lie below --vocab-size, else in the tokenizer that the flags name, else in the manifest's. "
        "The exit status is 1 if any dataset is damaged, or if files of a per-file job are missing."
    )
    add = parser.add_argument
    add("prefixes", nargs="+", metavar="PREFIX", help="prefixes, folders or globs")
    add("--json", action="store_true", help="print the findings as JSON")
    add_tokenizer_flags(parser)


def _vocab_size(args: argparse.Namespace) -> int | None:
    # NullTokenizer's --vocab-size may leave out the EOD.
    if not names_a_tokenizer(args) or (
        args.vocab_size is not None and args.tokenizer_type != "NullTokenizer"
    ):
        return args.vocab_size
    tokenizer = tokenizer_from_flags(args)
    if args.tokenizer_type == "HFTokenizer":  # Its size leaves out the added tokens.
        return max(tokenizer.vocabulary().values()) + 1
    return tokenizer.vocab_size


def respell_report(findings: Iterable[Finding], not_checked: list[str]) -> None:
    """Changes these parts of a report in place, so that the text and the JSON both name flags."""
    for finding in findings:
        finding.message = respelled(finding.message)
    not_checked[:] = map(respelled, not_checked)


def say_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        say(f"  {finding.kind.value}: {finding.message}")
        if finding.documents:
            say(f"    Affects {finding.documents}")


def _say_report(report: VerifyReport) -> None:
    counts = {"document": report.documents, "sequence": report.sequences, "token": report.tokens}
    facts = [each for each in (report.dialect, report.dtype) if each]
    facts += [counted(number, noun) for noun, number in counts.items() if number is not None]
    verdict = f"{report.prefix}: {'sound' if report.sound else 'DAMAGED'}"
    say(f"{verdict} ({', '.join(facts)})" if facts else verdict)
    say_findings(report.findings)
    if report.checked:
        say(f"  Checked: {', '.join(report.checked)}")
    for what in report.not_checked:
        say(f"  Not checked: {what}")
    if any(
        each.kind in {*KNOWN_CORRUPTIONS, Kind.ORIGINS}
        or (each.file.endswith(".idx") and each.kind != Kind.LOSS_MASK)
        for each in report.findings
    ):
        say(f"  Try: indexed repair {shlex.quote(report.prefix)} --output-prefix NEW")


def run(args: argparse.Namespace) -> int:
    # Asked first, so that a file which is finished meanwhile is not passed as sound unseen.
    unfinished = [job for name in args.prefixes for job in unfinished_jobs(name)]
    prefixes = without_masks(dict.fromkeys(each for name in args.prefixes for each in find_remains(name)))
    vocab_size, reports = _vocab_size(args), []
    for prefix in prefixes:
        with staged_progress("B") as progress:
            report = verify(prefix, vocab_size=vocab_size, progress=progress)
        respell_report(report.findings, report.not_checked)
        reports.append(report)
        if not args.json:
            _say_report(report)
    damaged = sum(not report.sound for report in reports)
    missing = list(dict.fromkeys(each for job in unfinished for each in job.missing_inputs()))
    if args.json:
        datasets = list(map(asdict, reports))
        say_json({"sound": not (damaged or missing), "datasets": datasets, "missing": missing})
    else:
        for each in missing:
            say(f"MISSING: the dataset of {each}")
        if len(reports) > 1 or missing:
            lacking = f", {len(missing):,} missing" if missing else ""
            say(f"{len(reports) - damaged:,} sound, {damaged:,} damaged{lacking}")
    return int(bool(damaged or missing))
