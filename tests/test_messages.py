"""Whoever searches docs/recovery.md for the words of a logged message finds it."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
LOGGING_CALL = re.compile(r"logger\.\w+$|warn|^Recovered$")  # many warnings are collected, and logged later
PLACEHOLDER = r"%[.\d]*[sdrgf]|\.\.\.|\b[NM]\b"
SHORTEST_MESSAGE = 25  # characters; a shorter text only frames another message
SHORTEST_PHRASE = 12


def phrases_in(page):
    quoted = re.findall(r"`([^`\n]+)`", page)
    parts = (part.strip() for quote in quoted for part in re.split(PLACEHOLDER, quote))
    return {part for part in parts if len(part) >= SHORTEST_PHRASE and " " in part}


def messages_in(source):
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and LOGGING_CALL.search(ast.unparse(call.func)):
            constants = (node.value for argument in call.args for node in ast.walk(argument) if is_text(node))
            if len(text := "|".join(constants)) >= SHORTEST_MESSAGE:
                yield text


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def test_every_logged_message_is_in_the_manual():
    phrases = phrases_in((ROOT / "docs/recovery.md").read_text())
    files = sorted(ROOT.glob("tune_resume/**/*.py"))
    messages = [(file.name, text) for file in files for text in messages_in(file.read_text())]
    assert len(messages) > 50
    missing = [f"{name}: {text}" for name, text in messages if not any(phrase in text for phrase in phrases)]
    assert not missing, "\n".join(missing)
