"""Every failure is a wl.Error that names its cause."""

import pickle

import numpy as np
import pytest
import torch
from samples import activations, assert_identical

import widelane as wl

T = activations()
FRAME = wl.encode(T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.encode([1.0, 2.0]), "must be a torch tensor.*not list"),
        (lambda: wl.encode(None), "not NoneType"),
        (lambda: wl.encode(torch.Tensor), "must be a torch tensor"),
        (wl.encode, "missing 1 required"),
        (lambda: wl.encode(T, "zstd"), "zstd"),
        (lambda: wl.encode(T, "fixed:9"), "fixed"),
        (lambda: wl.encode(T, 4), "codec must be a string.*not int"),
        (lambda: wl.encode(T, ["raw"]), "codec must be a string.*not list"),
        (lambda: wl.encode(T.int(), "fixed:4"), "int32"),
        (lambda: wl.encode(T, channel_axis=3), "axis"),
        (lambda: wl.encode(T, channel_axis="last"), "channel_axis must be an integer"),
        (lambda: wl.encode(T, channel_axis=2**70), "channel_axis must be from"),
        (lambda: wl.encode(T, device="tpu"), "unknown device 'tpu'"),
        (lambda: wl.encode(T, device=torch.device("meta")), "unknown device 'meta'"),
        (lambda: wl.encode(T, device=-1), "unknown device"),
        (lambda: wl.encode(T, device=["cpu"]), "device must be.*not list"),
        (lambda: wl.encode(T, device="cuda:99"), "cannot use cuda:99: "),
        (lambda: wl.decode("frame"), "must be bytes or another buffer, not str"),
        (lambda: wl.decode(T), "not Tensor"),
        (lambda: wl.decode(FRAME, framework="jax"), "unknown framework 'jax'"),
        (lambda: wl.decode(FRAME, framework=[]), "unknown framework"),
        (lambda: wl.move(T, None), "device must be.*not NoneType"),
        (lambda: wl.move(T, True), "device must be.*not bool"),
        (lambda: wl.move(T, "cpu", "best"), "best"),
        (lambda: wl.move(T.int(), "cpu", "fixed:4"), "int32"),
        (lambda: wl.encode_into([T], [], None, None, stream="main"), "stream must be"),
        (lambda: wl.check(np.zeros(2)), "statuses must be int32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(wl.Error, match=message):
        call()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "call", [wl.encode, wl.max_frame_bytes, lambda t: wl.move(t, "cpu", "raw")]
)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (T.to_sparse, "sparse_coo.*to_dense"),
        (T[0].to_sparse_csr, "sparse_csr.*to_dense"),
        (lambda: T.to("meta"), "meta device"),
        (lambda: torch.quantize_per_tensor(T.float(), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([T[0], T[1, :5]]), "nested"),
        (lambda: torch.empty(4, dtype=torch.bits8), "unsupported dtype torch.bits8"),
        (lambda: torch._efficientzerotensor(4), "no memory"),
    ],
)
def test_tensors_that_cannot_be_read(call, make, message):
    t = make()
    with pytest.raises(wl.Error, match=message):
        call(t)


def test_a_tensor_whose_storage_was_freed(device):
    t = activations(device=device)
    tail = t[1:]
    t.untyped_storage().resize_(0)
    for freed in (t, tail):
        with pytest.raises(wl.Error, match="no memory"):
            wl.encode(freed)


def test_asking_for_a_gpu_that_is_not_there(run_python):
    result = run_python(
        """
        import numpy, widelane as wl
        try:
            wl.move(numpy.zeros(3), "cuda")
        except wl.Error as error:
            print(error)
    """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert result.stdout.startswith("cannot use cuda:0: ")


def test_running_out_of_host_memory(run_python):
    result = run_python(
        """
        import resource, numpy, torch, widelane as wl
        frame = wl.encode(numpy.zeros(2**27, numpy.uint8), "raw")
        wl.decode(wl.encode(torch.zeros(3)))
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**25,) * 2)
        for call in [
            lambda: wl.encode(numpy.broadcast_to(numpy.uint8(1), 2**30), "raw"),
            lambda: bytes(frame),
            lambda: wl.decode(frame, framework="torch"),
            lambda: wl.decode(frame, framework="numpy"),
            lambda: wl.decode(frame, framework="dlpack"),
        ]:
            try:
                call()
            except wl.Error as error:
                print("memory" in str(error))
    """,
        WIDELANE_THREADS="1",
    )
    assert result.stdout.split() == ["True"] * 5


def test_running_out_of_gpu_memory(cuda):
    terabyte = torch.zeros(1, device=cuda).expand(2**38)
    with pytest.raises(wl.Error, match="memory"):
        wl.move(terabyte, cuda, "raw")
    with pytest.raises(wl.Error, match="memory"):
        wl.encode(terabyte, "raw")
    assert_identical(wl.move(T.to(cuda), cuda, "lossless"), T)


def test_errors_are_ordinary_exceptions():
    with pytest.raises(wl.FormatError) as caught:
        wl.decode(b"not a frame, though long enough to hold the header of one" * 4)
    assert isinstance(caught.value, wl.Error)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (wl.FormatError, str(caught.value))
