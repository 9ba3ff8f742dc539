"""The choices behind streaming, on a stand-in for the GPU's copy engine."""

import itertools
import random

import pytest
import torch
import transformers as tf

import widelane as wl
from widelane._arguments import parse_codec
from widelane.torch._weights import calls, frames
from widelane.torch._weights.budget import Budget, Demand
from widelane.torch._weights.decoder import Decoder
from widelane.torch._weights.inventory import choose_forms, entries_of
from widelane.torch._weights.placement import Claim, Place, Placer
from widelane.torch._weights.prefetch import Prefetcher
from widelane.torch._weights.working_memory import divide_budget, least_budget

KIND = (torch.bfloat16, "lossless")


class EagerCopies:
    """Copies at once, and lets a reader run only when a copy waits for it: the worst timing."""

    def __init__(self, size):
        self.size, self.ring, self.readers = size, torch.zeros(size, dtype=torch.uint8), []
        self.address = self.ring.data_ptr()

    def copy(self, source, offset, readers):
        self.run_readers(max(readers, default=0))
        self.ring[offset : offset + len(source)] = source
        return 0

    def read(self, copied, queue_reader, *arguments):
        self.readers.append(lambda: queue_reader(*arguments))
        return len(self.readers)

    def run_readers(self, count):
        for index, reader in enumerate(self.readers[:count]):
            self.readers[index] = reader and reader()


class Streamed:
    def __init__(self, monkeypatch, count=12):
        monkeypatch.setattr(frames, "SEGMENT_BYTES", 4096)
        decoder, self.weights, self.values = Decoder(torch.device("cpu"), 10 * count), [], []
        for number in range(count):
            values = torch.randn(8 + 5 * number, 64).bfloat16()
            form = frames.Form(values)
            coded = frames.encode(form, frames.bytes_of(values), frames.RAW)
            self.weights.append(decoder.prepare(form, coded, decoder.admit(form)[1]))
            self.values.append(values)
        self.engine = EagerCopies(3 * form.most_segment_bytes(frames.RAW))
        self.prefetcher = Prefetcher(self.engine, self.weights.__getitem__, decoder.decode)
        self.monkeypatch, self.calls, self.reads = monkeypatch, itertools.count(), []

    def call(self, order):
        """Returns the misses."""
        before, call = self.prefetcher.misses, next(self.calls)
        self.monkeypatch.setattr(calls, "call_number", lambda: call)
        for number in order:
            target = torch.zeros_like(self.values[number])
            self.reads.append((target, self.values[number]))
            self.prefetcher.fetch(number, self.weights[number], target.data_ptr())
        return self.prefetcher.misses - before


def test_every_reader_finds_its_own_bytes(monkeypatch):
    streamed, choose = Streamed(monkeypatch), random.Random(0)
    for _ in range(100):
        order = choose.choices(range(12), k=choose.randint(1, 20))
        for _ in range(choose.randint(1, 4)):
            streamed.call(order)
    streamed.engine.run_readers(len(streamed.engine.readers))
    assert all(torch.equal(read, values) for read, values in streamed.reads)


ORDERS = {
    "not the model's": [3, 1, 2, 0, 7, 5, 6, 4],
    "a tied head": [0, 1, 2, 3, 4, 0],
    "a repeated block": [0, 1, 2, 1, 2, 1, 2, 3],
    "backward with checkpoints": [0, 1, 2, 3, 2, 3, 3, 2, 0, 1, 1, 0],
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_an_order_is_learnt_from_one_call(monkeypatch, order):
    streamed = Streamed(monkeypatch)
    misses = [streamed.call(order) for _ in range(5)]
    assert misses[0] > 1 >= misses[1]
    assert misses[2:] == [0, 0, 0]


def test_choices_that_keep_changing_are_not_guessed_at(monkeypatch):
    streamed, choose = Streamed(monkeypatch), random.Random(0)
    orders = [choose.sample(range(12), 6) for _ in range(200)]
    for order in orders:
        streamed.call(order)
    needed = sum(s.size for order in orders for number in order for s in streamed.weights[number])
    assert streamed.prefetcher.copied_bytes < 1.25 * needed


def placed(claims, room):
    placer = Placer(Budget(room, 0, 3000, room), claims)
    places = {i: placer.place(claims[i], claims[i].raw_bytes * 2 // 3) for i in placer.order()}
    return [places[i] for i in range(len(claims))]


@pytest.mark.parametrize("room", [3000, 20_000, 50_000, 59_900])
def test_streamed_weights_are_spread_evenly_within_the_budget(room):
    places = placed([Claim(0, KIND, 900)] * 100, room)
    streamed = [i for i, place in enumerate(places) if place is Place.STREAMED]
    assert 0 <= room - 3000 - 600 * (100 - len(streamed)) < 600 + room // 500
    assert Place.RAW not in places
    gaps = torch.tensor([-1, *streamed, 100]).diff()
    assert gaps.max() <= 1 + 1.5 * 100 / len(streamed)


def test_room_to_spare_keeps_the_small_and_much_used_weights_raw():
    claims = [Claim(0, KIND, 300), Claim(0, KIND, 900), Claim(2, KIND, 300)] * 10
    assert set(placed(claims, 10_100)) == {Place.CODED}
    assert placed(claims, 11_100) == [Place.RAW, Place.CODED, Place.CODED] * 10


def test_weights_that_are_read_least_are_streamed_first():
    places = placed([Claim(1, KIND, 900), Claim(0, KIND, 900)] * 10, 10_000)
    assert (places[::2].count(Place.STREAMED), places[1::2].count(Place.STREAMED)) == (9, 0)


def test_large_weights_are_streamed_before_small_ones():
    claims = [Claim(0, KIND, 60 << 20), Claim(0, KIND, 15 << 20)] * 10
    places = placed(claims, 301 << 20)
    assert (places[::2].count(Place.STREAMED), places[1::2].count(Place.STREAMED)) == (5, 0)


@pytest.mark.parametrize(("room", "place"), [(14_000, Place.STREAMED), (17_000, Place.CODED)])
def test_a_table_that_is_coded_first_takes_no_room_from_the_others(room, place):
    claims = [Claim(0, KIND, 900)] * 20 + [Claim(3, KIND, 6000, goes_first=True)]
    placer = Placer(Budget(room, 0, 1000, room), claims)
    assert placer.order()[0] == 20
    places = [placer.place(claims[i], claims[i].raw_bytes * 2 // 3) for i in placer.order()]
    assert places[0] is place
    assert Place.STREAMED not in places[1:]


def entries_at_the_8b_shape(**fields):
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes | fields)).bfloat16()
    choose_forms({"": model}, entries := entries_of({"": model}))
    return entries


def uncoded_at_the_8b_shape(gibibytes, codec="lossless", **fields):
    entries = entries_at_the_8b_shape(**fields)
    budget, uncoded = divide_budget(
        int(gibibytes * 2**30), entries, parse_codec(codec, -1), torch.device("cuda", 0)
    )
    return [entry.name for entry in uncoded], budget.working_bytes >> 20


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_outsized_head_stays_uncoded_in_place_of_the_room_to_decode_it(is_tied):
    names, working = uncoded_at_the_8b_shape(9, tie_word_embeddings=is_tied)
    assert names == ["model.embed_tokens.weight" if is_tied else "lm_head.weight"]
    assert working < 280


def test_a_head_stays_coded_if_it_is_small_or_lossy_or_has_no_room():
    assert uncoded_at_the_8b_shape(9, vocab_size=16000)[0] == []
    for names, working in (uncoded_at_the_8b_shape(9, "fixed:8"), uncoded_at_the_8b_shape(1.55)):
        assert (names, working > 1002) == ([], True)


@pytest.mark.parametrize("codec", ["raw", "lossless", "fixed:8"])
def test_the_least_budget_is_enough_and_a_byte_less_is_not(codec):
    model = entries_at_the_8b_shape(), parse_codec(codec, -1), torch.device("cuda", 0)
    least = least_budget(*model)
    assert divide_budget(least, *model)[0].total == least
    with pytest.raises(wl.Error, match=f"at least {-(-least >> 20)} MiB"):
        divide_budget(least - 1, *model)


def test_blocks_stay_alike_where_weights_do_not_shrink():
    claims = [Claim(0, (torch.uint8, "lossless"), 900)] * 100
    placer = Placer(Budget(50_000, 0, 3000, 50_000), claims)
    assert {placer.place(claim, 901) for claim in claims} == {Place.CODED, Place.STREAMED}


def test_a_budget_that_is_too_small_says_what_is_enough():
    demand = Demand(plain=5 << 20, large=9 << 30, working=100 << 20, segment=(100 << 20) + 1)
    with pytest.raises(wl.Error, match=r"of 405 MiB is too small: .* at least 406 MiB"):
        Budget.divide(405 << 20, demand)
    assert Budget.divide(406 << 20, demand).ring_bytes >= 300 << 20
