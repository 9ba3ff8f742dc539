import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def run(example, *arguments, processes=1):
    launcher = (*TORCHRUN, f"--nproc-per-node={processes}") if processes > 1 else ()
    result = subprocess.run(
        [sys.executable, *launcher, ROOT / "examples" / example, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_chat_answers_from_the_document(tmp_path):
    document = tmp_path / "log.txt"
    document.write_text("The ship is named Aurora. " + "The sea was calm that day. " * 60)
    questions = ("What is the ship named?", "How was the sea?")
    answers = run("long_chat.py", document, *questions, "--codec", "fixed:4", "--tokens", "12")
    assert "Aurora" in answers
    assert "calm" in answers


def test_the_split_diffusion_transformer():
    printed = run("split_diffusion.py", "--codec", "fixed:4")
    assert "transformer_blocks" in printed
    assert 0 < float(printed.split()[-1]) < 0.1


def test_the_diffusion_pipeline_draws_the_same_within_a_budget(tmp_path):
    printed = run("diffusion_in_a_budget.py", tmp_path / "coded.png", "--budget", "2MiB")
    raw, coded, streamed = (
        int(n.replace(",", "")) for n in re.findall(r"[\d,]+(?= [rcs])", printed)
    )
    assert 0 < raw < coded + streamed
    run("diffusion_in_a_budget.py", tmp_path / "raw.png", "--codec", "raw")
    assert (tmp_path / "coded.png").read_bytes() == (tmp_path / "raw.png").read_bytes()


def test_the_pipeline_continues_its_prompt():
    assert "Monday, Tuesday, Wednesday" in run("pipeline.py", "--codec", "fixed:6", processes=2)


def test_tensor_parallelism_continues_its_text(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # It takes a card for each rank.
    text = tmp_path / "days.txt"
    text.write_text(
        "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 80 + "Monday,"
    )
    model = ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    printed = run("tensor_parallel.py", text, *model, "--codec", "fixed:6", processes=3)
    assert "60 layers overlap" in printed
    assert "Tuesday, Wednesday, Thursday" in printed


def test_training_lowers_the_loss():
    printed = run("train_ddp.py", ROOT / "LICENSE", "--steps=3", "--error-feedback", processes=2)
    before, after = map(float, re.findall(r"loss \w+: (\S+)", printed))
    assert after < before


def test_a_second_process_answers_about_what_the_first_read(tmp_path):
    document = tmp_path / "log.txt"
    document.write_text("The ship is named Aurora. " + "The sea was calm that day. " * 60)
    tier = ("--tier", f"disk:{tmp_path}")
    read = int(re.search(r"reused 0 of (\d+)", run("shared_document.py", document, *tier))[1])
    answer = run("shared_document.py", document, "What is the ship named?", *tier)
    assert "Aurora" in answer
    assert f"reused {read} of" in answer


def test_two_workers_attend():
    printed = run("attention_workers.py", "--codec", "fixed:6", processes=3)
    assert "Thursday, Friday" in printed
    assert re.search(r"the workers hold [1-9]\S* MiB and [1-9]", printed)
