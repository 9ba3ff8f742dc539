"""Loading weights: `wl.load` beside safetensors, the host's peak memory, and real weights' ratios.

    python bench/weights_loading.py speed FOLDER     # writes 15 GB there; needs a GPU
    python bench/weights_loading.py ratios MODEL [--fp8-file FILE.safetensors]

`speed` uses 16 layers of Llama-3.1-8B's shape, with random weights. `ratios` takes a hub name, and
can save some matrices in fp8 for `widelane bench`.
"""

import argparse
import copy
import multiprocessing
import re
import subprocess
from pathlib import Path

import safetensors.torch
import torch
import transformers
from llama_shape import CONFIG, race
from weights import GIB, with_random_weights

import widelane as wl
from widelane.torch import offload_weights

HALF_CONFIG = copy.deepcopy(CONFIG)
HALF_CONFIG.num_hidden_layers = 16


def resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def fill_from(checkpoint: Path) -> None:
    """Runs in a new process, whose peak is then that of the loading."""
    torch.zeros(1, device="cuda")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(HALF_CONFIG, dtype=torch.bfloat16)
    before = resident_bytes("VmRSS")
    now = offload_weights(model, "4GiB", checkpoint=checkpoint).statistics
    print(
        f"filling from {checkpoint.name}: {now.model_bytes / GIB:.2f} GiB raw, "
        f"{now.host_bytes / GIB:.2f} GiB streamed; the process went from {before / GIB:.2f} GiB to "
        f"a peak of {resident_bytes('VmHWM') / GIB:.2f} GiB",
        flush=True,
    )


def speed(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    plain, pack = folder / "model.safetensors", folder / "model.wl"
    state = with_random_weights(lambda: transformers.LlamaForCausalLM(HALF_CONFIG)).state_dict()
    safetensors.torch.save_file(state, plain)
    subprocess.run(["widelane", "pack", plain, pack], check=True)
    assert all(torch.equal(state.pop(name), t) for name, t in wl.load(pack, "cuda").items())
    assert not state
    calls = {
        "safetensors, raw file": lambda: safetensors.torch.load_file(plain, "cuda"),
        "wl.load, pack": lambda: wl.load(pack, "cuda"),
        "wl.load, raw file": lambda: wl.load(plain, "cuda"),
    }
    for name, spent in race(calls, rounds=3).items():
        print(
            f"{name:24}{spent:8.0f} ms {plain.stat().st_size / spent / 1e6:6.1f} GB/s", flush=True
        )
    for checkpoint in (plain, pack):
        process = multiprocessing.get_context("spawn").Process(target=fill_from, args=[checkpoint])
        process.start()
        process.join()


def to_fp8(matrix: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    values = matrix.float()
    return (values * (448 / values.abs().amax(axes, keepdim=True))).to(torch.float8_e4m3fn)


def ratios(name: str, fp8_file: Path | None) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    matrices = [m.weight.detach() for m in model.base_model.modules() if type(m) is torch.nn.Linear]
    for kind, convert in {
        "bfloat16": lambda matrix: matrix,
        "e4m3, a scale for each matrix": lambda matrix: to_fp8(matrix, (0, 1)),
        "e4m3, a scale for each row": lambda matrix: to_fp8(matrix, (1,)),
        "e4m3, cast": lambda matrix: matrix.to(torch.float8_e4m3fn),
        "e5m2, cast": lambda matrix: matrix.to(torch.float8_e5m2),
    }.items():
        sizes = [(t.nbytes, wl.encode(t).nbytes) for t in map(convert, matrices)]
        print(f"{kind:32}{sum(raw for raw, _ in sizes) / sum(coded for _, coded in sizes):.3f}")
    if fp8_file is not None:
        sample = {str(i): to_fp8(m, (0, 1)).view(-1, 2048)[:32] for i, m in enumerate(matrices)}
        safetensors.torch.save_file(sample, fp8_file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["speed", "ratios"])
    parser.add_argument("source", metavar="FOLDER_OR_MODEL")
    parser.add_argument("--fp8-file", type=Path)
    arguments = parser.parse_args()
    if arguments.job == "speed":
        speed(Path(arguments.source))
    else:
        ratios(arguments.source, arguments.fp8_file)
