"""The library names Python arguments in its messages, and each command respells them as its own flags."""

import ast
import importlib
import json
import logging
import re
import warnings
from functools import cache

import pytest

import indexed
from indexed.audit.verifying.verify import verify
from indexed.cli.main import COMMANDS
from indexed.cli.parser import Parser
from indexed.cli.spelling import FlagSpelling, respelled, use_spelling
from tests.commands import ROOT, write_jsonl
from tests.datasets import write_dataset

# Where the library names a flag of another program's command line, which no argument of ours could replace.
FOREIGN_FLAGS = {
    "compat/": "the drop-ins run inside Megatron's training script, whose flags their user passes",
}
NOT_ARGUMENTS = {"punkt": "the name of an NLTK data package"}
# A flag after "Megatron's", and a whole command in backticks, are not advice about this call's arguments.
ANOTHER_COMMAND = re.compile(r"Megatron's --[\w-]+|`[a-z]+ [^`]*`")


def command(name):
    module = importlib.import_module(f"indexed.cli.{name}")
    module.add_flags(parser := Parser())
    return parser, getattr(module, "FLAG_ALIASES", {})


@cache
def library():
    package = ROOT / "indexed"
    paths = {path.relative_to(package).as_posix(): path for path in sorted(package.rglob("*.py"))}
    return {name: ast.parse(path.read_bytes()) for name, path in paths.items() if not name.startswith("cli/")}


def messages(tree):
    """Every string but the docstrings, with its line. A field of an f-string becomes {}."""
    left_out = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            left_out.update(node.values)
            yield node.lineno, "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in left_out:
            yield node.lineno, node.value


def arguments(tree):
    """The names of all parameters, and of all fields of classes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.ClassDef):
            yield from (field.target.id for field in node.body if isinstance(field, ast.AnnAssign))


def faults(trees):
    flags = {flag for name in COMMANDS for flag in command(name)[0]._option_string_actions}
    known = {name for tree in trees.values() for name in arguments(tree)}
    for path, tree in trees.items():
        for line, text in messages(tree):
            if not path.startswith(tuple(FOREIGN_FLAGS)):
                for flag in re.findall(r"(?<![\w-])--[a-z{][\w{}-]*", ANOTHER_COMMAND.sub("", text)):
                    if "{" in flag or flag.replace("_", "-") in flags:
                        yield f"{path}:{line} names the flag {flag}"
            for name in re.findall(r"`([a-z][a-z0-9_]*)(?:=[^`]+)?`", text):
                if name not in known and name not in NOT_ARGUMENTS:
                    yield f"{path}:{line} names `{name}`, which is no argument"


def test_the_library_names_real_arguments_and_no_flags():
    assert len(library()) > 100
    assert list(faults(library())) == []


def test_that_check_finds_each_kind_of_fault():
    source = '''
def build(force, name):
    """Like --force."""
    print("give `force=True`, as with Megatron's --seed, or run `indexed merge --force`")
    print("give --force")
    print(f"give --retro-{name}")
    print(f"give `forse={name}`")
'''
    assert sorted(faults({"a.py": ast.parse(source)})) == [
        "a.py:5 names the flag --force",
        "a.py:6 names the flag --retro-{}",
        "a.py:7 names `forse`, which is no argument",
    ]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_alias_leads_from_a_real_argument_to_a_real_flag(name):
    parser, aliases = command(name)
    known = {each for tree in library().values() for each in arguments(tree)}
    for argument, flag in aliases.items():
        assert argument.partition("=")[0] in known
        assert FlagSpelling(parser, aliases).has(flag.split()[0]), flag


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("preprocess", "`on_error='skip'` or `force=True`", "--on-error skip or --force"),
        ("preprocess", "`json_keys=['a', 'b c']`, `max_tokens=N`", "--json-keys a 'b c', --max-tokens N"),
        ("preprocess", "`add_bos=False`, `force=False`", "--no-add-bos, `force=False`"),
        ("preprocess", "`add_special_tokens=False`", "--tokenizer-hf-no-include-special-tokens"),
        (
            "preprocess",
            "`eod`'s id, `cache_dir`, `mmap=False`",
            "--eod-token's id, `cache_dir`, `mmap=False`",
        ),
        ("repair", "`eod=2`, `vocab_size`", "--eod 2, `vocab_size`"),
        ("convert", "`source` and `to='flat'`", "SRC and --to flat"),
        ("trace", "`cache_dir`, `mmap=False`", "--data-cache-path, --no-mmap-bin-files"),
        ("plan", "`data_sharding=False`, `eod_mask_loss=True`", "--no-data-sharding, `eod_mask_loss=True`"),
        ("analyze", '`task="map"`, `cache_dir`', "--analyzing-task map, --data-cache-path"),
        ("retro", "`seq_length`, `tokenizer`", "--retro-gpt-seq-length, --retro-gpt-tokenizer-model"),
        ("retro", "`index_str='IVF256,Flat'`", "--retro-index-str IVF256,Flat"),
        ("trace", """the run's '`seed`' and "it's `seed`": `seed`""", None),
    ],
)
def test_an_argument_becomes_only_a_flag_that_the_command_has(name, message, expected):
    use_spelling(FlagSpelling(*command(name)))
    found = respelled(message)
    use_spelling(None)
    assert found == (expected or message.replace(": `seed`", ": --seed"))
    assert respelled(message) == message


def test_the_same_mistake_in_python_and_on_the_command_line(cli, tmp_path):
    source, prefix = write_jsonl(tmp_path / "a.jsonl", ["a"]), write_dataset(tmp_path / "a", [[[1, 2]]])
    for call, words, argument, flag in [
        (
            lambda: indexed.preprocess(source, tmp_path / "b", tokenizer="bytes", csv_skip_rows=-1),
            ["preprocess", "--input", source, "--tokenizer", "bytes", "--csv-skip-rows", -1],
            "`csv_skip_rows`",
            "--csv-skip-rows",
        ),
        (
            lambda: indexed.load_tokenizer(type="NullTokenizer"),
            ["show", prefix, "--tokenizer-type", "NullTokenizer"],
            "`vocab_size`",
            "--vocab-size",
        ),
        (
            lambda: verify(str(prefix), vocab_size=0),
            ["verify", prefix, "--vocab-size", 0],
            "`vocab_size`",
            "--vocab-size",
        ),
    ]:
        with pytest.raises(indexed.IndexedError, match=argument) as caught:
            call()
        status, _, err = cli(*words)
        assert (status, "--" in str(caught.value), "`" in err) == (1, False, False)
        assert flag in err


def test_notes_are_respelled_in_text_and_in_json(cli, tmp_path):
    prefix = write_dataset(tmp_path / "a", [[[1] * 9]])
    assert "give `vocab_size` or `tokenizer`" in verify(str(prefix)).not_checked[0]
    for form in ([], ["--json"]):
        assert "give --vocab-size or --tokenizer" in cli("verify", prefix, *form)[1]
    run = ["--seq-length", 4, "--global-batch-size", 1, "--split", "1", "--train-iters", 9]
    _, out, err = cli("plan", "--data-path", prefix, prefix, *run, "--json")
    assert any(each.endswith("use --dataloader-type cyclic") for each in json.loads(out)["warnings"])
    assert "use --dataloader-type cyclic" in err


def test_warnings_and_log_lines_are_respelled(cli, monkeypatch):
    def run(args):
        warnings.warn("give `force=True`", stacklevel=1)
        logging.getLogger("indexed.merge").info("reading `inputs`")

    monkeypatch.setattr("indexed.cli.merge.run", run)
    err = cli("merge", "--input", "a", "--output-prefix", "b")[2]
    assert err == "warning: give --force\nreading --input\n"


def test_documents_are_never_respelled(cli, tmp_path):
    text = "set `seed` and `ids=True`"
    prefix = write_dataset(tmp_path / "a", [[list(text.encode())]] * 2)
    run = ["--data-path", prefix, "--seq-length", len(text), "--global-batch-size", 1, "--split", "1"]
    for words in (["show", prefix], ["show", prefix, "--jsonl"], ["trace", *run, "--text", text]):
        status, out, _ = cli(*words, "--tokenizer", "bytes")
        assert (status, text in out, "--seed" in out, "--ids" in out) == (0, True, False, False)
