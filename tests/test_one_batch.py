"""`python -m headrace.bench_one_batch`."""

import json
import subprocess
import sys

import pytest

from headrace.backends.torch.plain import PlainOps
from headrace.errors import EngineError
from headrace.options import Options
from headrace.workshop import one_batch
from headrace.workshop.options import OneBatch

BACK_ENDS = {"cpu": [], "torch": ["--backend", "torch"], "two-ranks": ["--tp", 2]}


def run(model, *flags):
    command = [sys.executable, "-m", "headrace.bench_one_batch", "--model-path", model, *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_every_combination_gets_its_lines_and_its_row(tiny, tmp_path, back_end):
    sizes = "--batch-size", 1, 3, "--input-len", 300, "--output-len", 4, 1
    result = run(tiny, *BACK_ENDS[back_end], *sizes, "--result-filename", tmp_path / "rows")
    assert result.returncode == 0, result.stderr
    titles = "Prefill. latency:", "Decode.  median latency:", "Total. latency:"
    assert [sum(line.startswith(title) for line in result.stdout.splitlines()) for title in titles] == [4, 2, 4]
    rows = [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]
    assert [(row["batch_size"], row["output_len"]) for row in rows] == [(1, 4), (1, 1), (3, 4), (3, 1)]
    assert rows[2]["median_decode_throughput"] == pytest.approx(3 / rows[2]["median_decode_latency"])
    assert rows[2]["overall_throughput"] == pytest.approx(3 * 304 / rows[2]["total_latency"])
    ranks = 2 if back_end == "two-ranks" else 1
    share = (tiny / "model.safetensors").stat().st_size / ranks
    assert rows[0]["weights_bytes_per_device"] == pytest.approx([share] * ranks, rel=0.02)


@pytest.mark.parametrize("back_end", ["cpu", "two-ranks"])
@pytest.mark.parametrize(("weights", "reference"), [("auto", "transformers"), ("dummy", "our own logits")])
def test_correct_logits_pass(tiny, back_end, weights, reference):
    result = run(tiny, *BACK_ENDS[back_end], "--load-format", weights, "--correct")
    assert result.returncode == 0, result.stderr
    assert f"agree with {reference}" in result.stdout
    assert "prefill logits (first half)" in result.stdout


def test_a_wrong_op_fails(tiny, monkeypatch):
    monkeypatch.setattr(PlainOps, "_rotate", lambda self, heads, *_: heads)
    with pytest.raises(EngineError, match="differ from transformers"):
        one_batch.run(Options(str(tiny), backend="torch"), OneBatch(correct=True))


def test_a_wrong_sum_over_ranks_fails_on_dummy_weights(tiny, monkeypatch):
    add_up = PlainOps._sum_over_ranks
    monkeypatch.setattr(PlainOps, "_sum_over_ranks", lambda self, x: (add_up(self, x.clone()), x)[1])
    with pytest.raises(EngineError, match="differ from our own"):
        one_batch.run(Options(str(tiny), tp_size=2, load_format="dummy"), OneBatch(correct=True))


def test_a_batch_that_does_not_fit_is_refused(tiny):
    result = run(tiny, "--max-total-tokens", 256, "--batch-size", 4, "--input-len", 100, "--log-level", "error")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "--max-total-tokens 512" in result.stderr
