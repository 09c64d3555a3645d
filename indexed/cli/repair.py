"""`indexed repair`."""

import argparse
from dataclasses import asdict

from indexed.audit.verifying.recovery import Hints
from indexed.audit.verifying.repair import repair
from indexed.audit.wording import counted
from indexed.cli.terminal import say, say_json, staged_progress
from indexed.cli.verify import respell_report, say_findings
from indexed.format.dtypes import MEGATRON_CODES


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prefix", metavar="PREFIX", help="the damaged dataset, which is only read")
    add("--output-prefix", required=True, metavar="NEW", help="writes NEW.bin and NEW.idx")
    add("--force", action="store_true", help="replace existing output")
    add("--json", action="store_true", help="print what was done as JSON")
    add = parser.add_argument_group("where the index no longer tells").add_argument
    add("--eod", type=int, metavar="ID", help="the id that ends a document (default: the manifest's)")
    add(
        "--dtype",
        choices=[dtype.name for dtype in MEGATRON_CODES if dtype.kind != "f"],
        help="the type of the ids (default: the manifest's)",
    )
    add("--sequences-are-documents", action="store_true", help="the text was not split into sentences")


def run(args: argparse.Namespace) -> None:
    hints = Hints(args.eod, args.sequences_are_documents)
    with staged_progress("B") as progress:
        done = repair(
            args.prefix,
            args.output_prefix,
            hints=hints,
            dtype=args.dtype,
            force=args.force,
            progress=progress,
        )
    respell_report(done.findings, done.not_checked)
    if args.json:
        say_json(asdict(done))
        return
    say(f"Found in {args.prefix}:")
    say_findings(done.findings)
    counts = (counted(getattr(done, f"{noun}s"), noun) for noun in ("document", "sequence", "token"))
    say(f"Wrote {done.prefix}: {', '.join(counts)}")
    for step in done.steps:
        say(f"  {step}")
    for loss in done.lost or ["nothing"]:
        say(f"  Lost: {loss}")
    for what in done.not_checked:
        say(f"  Not checked: {what}")
