"""`headrace generate`, `chat` and `bench`, run as commands."""

import codecs
import json
import socket
import subprocess

import pytest

from tests.support.checkpoints import SMOL
from tests.support.servers import HEADRACE


def run(*arguments, typed=""):
    return subprocess.run([*HEADRACE, *map(str, arguments)], input=typed, capture_output=True, text=True, timeout=300)


def served_reply(server, *turns):
    messages = [{"role": "assistant" if index % 2 else "user", "content": turn} for index, turn in enumerate(turns)]
    return (
        server.openai.chat.completions.create(model="", messages=messages, temperature=0, max_tokens=20)
        .choices[0]
        .message.content
    )


def test_generate_prints_the_chat_reply_alone(smol_server):
    flags = "--model", SMOL, "--temperature", 0, "--max-tokens", 20
    wanted = served_reply(smol_server, "Name a fruit.") + "\n"
    assert run("generate", "Name a fruit.", *flags).stdout == wanted
    assert run("generate", "-", *flags, typed="Name a fruit.").stdout == wanted


def test_chat_remembers_until_it_is_cleared(smol_server):
    first = served_reply(smol_server, "My name is Ada.")
    replies = (
        first,
        served_reply(smol_server, "My name is Ada.", first, "Who am I?"),
        served_reply(smol_server, "Who am I?"),
    )
    typed = "My name is Ada.\n\nWho am I?\n/clear\nWho am I?\n"
    assert run("chat", SMOL, "--temperature", 0, "--max-tokens", 20, typed=typed).stdout == "\n".join(replies) + "\n"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate"], "PROMPT"),
        (["generate", "Hi", "--temperature", "warm"], "--temperature"),
        (["generate", "Hi", "--top-p", "2"], "top_p"),
        (["generate", "Hi", "--model", "./nowhere"], "./nowhere"),
        (["serve", "--prot", "1"], "--port"),
        (["serve", "--port", "99999"], "--port"),
        (["bench", "--data", "nowhere.jsonl"], "nowhere.jsonl"),
    ],
)
def test_a_mistake_gets_one_line(arguments, named):
    result = run(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert named in result.stderr


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_bench_reports_the_servers_own_counts(smol_server, route):
    flags = "--requests", 6, "--concurrency", 3, "--input-len", 20, "--output-len", 7, "--request-rate", 50
    figures = json.loads(run("bench", smol_server.url, "--route", route, "--json", *flags).stdout)
    assert (figures["requests"], figures["failed"], figures["output_tokens"]) == (6, 0, 42)
    assert figures["output_tokens_per_second"] == pytest.approx(42 / figures["seconds"])
    assert 0 < figures["first_token_ms"]["p50"] <= figures["first_token_ms"]["p99"] < figures["whole_request_ms"]["p99"]
    assert 0 < figures["per_token_ms"]["p50"] < figures["whole_request_ms"]["p99"] / 6


def test_bench_reads_prompts_as_people_save_them_and_counts_failures(tiny_server, tmp_path):
    rows = (
        {"prompt": "é"},
        {"turns": ["b"]},
        {"messages": [{"role": "user", "content": "c"}]},
        {"question": "word " * 2000},
    )
    (tmp_path / "prompts.jsonl").write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(map(json.dumps, rows)).encode())
    result = run(
        "bench", tiny_server.url + "/v1/", "--data", tmp_path / "prompts.jsonl", "--requests", 4, "--output-len", 9
    )
    assert "3 requests" in result.stdout
    assert "first token" in result.stdout
    assert result.returncode == 1
    assert "1 of 4 requests failed" in result.stderr


def test_bench_says_when_nothing_is_listening():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run("bench", f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "Start the server" in result.stderr
