"""Which checks run on which devices, and in what order.

The order puts the first card and the first pair before the others, in case the time runs out.
"""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._native import MAX_RANKS
from . import bench_results
from .results import Check, Outcome, Status
from .runner import Runner
from .video_back_end import WITHOUT_SOFTWARE

_MOST_PAIRS = 3
_COLLECTIVES_SECONDS = 120
_OPEN = "The driver opens the card"
_STORED_FRAMES = f"{__package__}.video_back_end:stored_frames"
_SELF_TEST = f"{__package__}.video_back_end:encoder_self_test"

# The Python checks, by title. Each is a module of `checks` and a function in it.
_ON_ONE_DEVICE = {
    "lossless: bfloat16, float16, float32": "codecs:lossless_floats",
    "lossless: 8-bit floats": "codecs:lossless_float8",
    "lossless: integers and bool": "codecs:lossless_integers",
    "fixed:2 to fixed:8": "codecs:fixed",
    "bounded": "codecs:bounded",
    "Queued transfers": "transfers:queued",
    "Paged KV cache through a store": "transfers:paged_store",
    "Attention kernel": "models:attention",
    "offload_weights": "models:offloaded_weights",
    "calibrated": "calibrated:round_trip",
}
_ON_A_PAIR = {
    "Queued moves, and frames through the host": "transfers:between_devices",
    "attach": "models:split_model",
}
_ON_VIDEO_ENGINES = {
    "NVENC and NVDEC: tensors": "video:tensors",
    "NVENC and NVDEC: live pictures": "video:live_pictures",
}
_IN_SOFTWARE = {
    "x265 and FFmpeg: tensors": "video:tensors",
    "x265 and FFmpeg: live pictures": "video:live_pictures",
}


def cards_in(outcomes: Mapping[Check, Outcome]) -> dict[str, dict[str, Any]]:
    """What the checks have learnt about each card. The first check to learn a fact stands."""
    cards: dict[str, dict[str, Any]] = {}
    for check, outcome in outcomes.items():
        for name, value in outcome.card.items():
            cards.setdefault(check.devices[0], {}).setdefault(name, value)
    return cards


def choose_pairs(devices: Sequence[str], models: Mapping[str, str]) -> list[tuple[str, str]]:
    """Pairs the first card with its neighbour, with the farthest card, and with other models."""
    if len(devices) < 2:
        return []
    first, *others = devices
    unlike = {models[card]: card for card in others if models[card] != models[first]}
    partners = dict.fromkeys([others[0], others[-1], *unlike.values()])
    return [(first, partner) for partner in partners][:_MOST_PAIRS]


class Schedule:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._has_torch = importlib.util.find_spec("torch") is not None

    def run(self, devices: Sequence[str]) -> None:
        """`devices` is ["cpu"], or GPUs. A GPU that is named twice is both ends of a pair."""
        if "cpu" in devices:
            self._check_cpu()
            return
        usable = self._open(devices)
        if not usable:
            return
        cards = cards_in(self._runner.outcomes)
        models = {device: cards[device]["model"] for device in usable}
        first_of_model: dict[str, str] = {}
        for device, model in models.items():
            first_of_model.setdefault(model, device)
        pairs = choose_pairs(usable, models)

        self._check_model(usable[0])
        if pairs:
            self._check_moves(pairs[0])
            self._functions(_ON_A_PAIR, pairs)
            self._check_collectives(pairs[0])
        else:
            self._skip_pairs(usable[0], "no second usable card; --devices 0,0 uses one card twice")
        for device, model in list(models.items())[1:]:
            if first_of_model[model] == device:
                self._check_model(device)
            else:
                self._transfers(device, "16MiB", "lossless")
        for pair in pairs[1:]:
            self._check_moves(pair)
        if len(usable) > 2:
            self._check_collectives(tuple(usable[:MAX_RANKS]))

    def _open(self, devices: Sequence[str]) -> list[str]:
        """Returns the devices that work and have room for the checks."""
        checks = {device: Check(_OPEN, (device,)) for device in devices}
        self._runner.run_functions(
            dict.fromkeys(checks.values(), f"{__package__}.machine:open_card")
        )
        return [d for d in devices if self._runner.outcomes[checks[d]].status is Status.PASSED]

    def _check_cpu(self) -> None:
        """Runs the checks that need no GPU, with the CPU in the GPU's place."""
        check = Check("Codec speed, 4MiB", ("cpu",))
        self._bench(check, "4MiB", "lossless,fixed:6", bench_results.kernels)
        self._runner.run_functions({Check("FFmpeg: stored frames", ("cpu",)): _STORED_FRAMES})
        self._functions(_ON_ONE_DEVICE | _IN_SOFTWARE | _ON_A_PAIR, [("cpu",)])
        for title in ("GPU kernels and transfers", "NVENC and NVDEC"):
            self._runner.skip(Check(title, ("cpu",)), "no GPU")
        self._skip_pairs("cpu", "no GPU")

    def _check_model(self, device: str) -> None:
        def kernels_and_transfers(report: bench_results.Report) -> Outcome:
            kernels, transfers = bench_results.kernels(report), bench_results.host_transfers(report)
            return Outcome(Status.PASSED, f"{transfers.detail}. {kernels.detail}", transfers.card)

        check = Check("Kernels and host transfers, 64MiB", (device,))
        self._bench(check, "64MiB", "lossless,fixed:6,fixed:4", kernels_and_transfers)
        # At this size, kernels read and write the frame in host memory directly.
        self._transfers(device, "1MiB", "lossless,fixed:6")
        self._functions(_ON_ONE_DEVICE, [(device,)])
        self._check_video(device)

    def _check_video(self, device: str) -> None:
        stored, self_test = (
            Check(t, (device,)) for t in ("NVDEC: stored frames", "NVENC: self-test")
        )
        self._runner.run_functions(
            {stored: _STORED_FRAMES, self_test: _SELF_TEST}, WITHOUT_SOFTWARE
        )
        if self._runner.outcomes[self_test].status is not Status.PASSED:
            return
        self._functions(_ON_VIDEO_ENGINES, [(device,)], WITHOUT_SOFTWARE)
        self._runner.run_bench(
            Check("NVENC's frames decoded in software", (device,)),
            ["--size", "16MiB", "--codec", "video:14"],
            bench_results.nvenc_in_software,
            bench_results.nvenc_in_software_excuse,
        )

    def _check_moves(self, pair: tuple[str, str]) -> None:
        for size in ("64MiB", "1MiB"):
            self._bench(
                Check(f"Moves, {size}", pair), size, "lossless,fixed:6", bench_results.moves
            )
        check = Check("Peer-to-peer path", pair)
        if pair[0] == pair[1]:
            self._runner.skip(check, "no second card")
        else:
            self._bench(check, "1MiB", "lossless", bench_results.peer_path)

    def _check_collectives(self, devices: tuple[str, ...]) -> None:
        check = Check("Collectives against NCCL", devices)
        if not self._has_torch:
            self._runner.skip(check, "torch is not installed")
            return
        self._runner.run_bench(
            check,
            ["--collectives"],
            bench_results.collectives,
            bench_results.collectives_excuse,
            _COLLECTIVES_SECONDS,
        )

    def _skip_pairs(self, device: str, reason: str) -> None:
        for title in ("Moves between cards", "Peer-to-peer path", "Collectives against NCCL"):
            self._runner.skip(Check(title, (device,)), reason)

    def _transfers(self, device: str, size: str, codecs: str) -> None:
        check = Check(f"Host transfers, {size}", (device,))
        self._bench(check, size, codecs, bench_results.host_transfers)

    def _bench(
        self, check: Check, size: str, codecs: str, judge: Callable[[bench_results.Report], Outcome]
    ) -> None:
        self._runner.run_bench(check, ["--size", size, "--codec", codecs], judge)

    def _functions(
        self,
        functions: Mapping[str, str],
        places: Sequence[tuple[str, ...]],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        batch = {
            Check(title, devices): f"{__package__}.checks.{function}"
            for devices in places
            for title, function in functions.items()
        }
        if self._has_torch:
            self._runner.run_functions(batch, environment)
            return
        for check in batch:
            self._runner.skip(check, "torch is not installed")
