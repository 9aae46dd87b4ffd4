"""Several ranks give one receipt."""

from pathlib import Path

import pytest
from features.receipts.user import command, lay_out, outcome, predict, replay, said

import gpuwitness
from gpuwitness.features.receipts.receipt import read_receipt
from gpuwitness.runtime.ranks.variables import Place, variables_of

pytestmark = pytest.mark.usefixtures("empty_folder")

START = """
import atexit, os, signal, torch, torch.distributed as dist
dist.init_process_group("nccl")
rank, fault = dist.get_rank(), os.stat("fault").st_size
"""
# A file's size says what goes wrong on rank 1.
DDP = f"""{START}
torch.cuda.set_device(device := int(os.environ["LOCAL_RANK"]))
torch.manual_seed(rank)
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32))
model.to(device, torch.bfloat16)
model.register_buffer('count', torch.full((1,), rank, device=device))
model.unused = torch.nn.Parameter(model[2].bias.detach() + 1)
parallel = torch.nn.parallel.DistributedDataParallel(model, [device], find_unused_parameters=True)
optimizer = torch.optim.SGD(parallel.parameters(), 0.1)
for step in range(1, 5):
    if (rank, step) == (1, 3):
        model[2].bias.data += fault == 1
        fault == 2 and signal.raise_signal(signal.SIGKILL)
        fault == 3 and 1 / 0
        fault == 4 and exit()
    parallel(torch.randn(32, 32).bfloat16()).sum().backward()
    optimizer.step()
if rank == 0:
    torch.save(model.state_dict(), "last.pt")
atexit.register(lambda: open(f"bye-{{rank}}", "w").close())
dist.barrier()
model.load_state_dict(torch.load("last.pt", map_location=f"cuda:{{device}}"))
"""


def test_ranks_are_predicted_recorded_and_replayed(install_card, apart):
    install_card()
    lay_out({"fault": ""})
    result = predict(DDP, "--ranks", 2)
    assert (result["steps"], result["ranks"], "rank order" in said(result)) == (4, 2, True)
    assert Path("bye-1").exists()
    assert outcome(replay("--output", "last.pt")) == ("pass",)
    Path("last.pt").unlink()
    assert gpuwitness.record("train.py", against="said.gwr", out="did.gwr").verdict == "pass"
    assert read_receipt("did.gwr").setup.machine != "CPU"
    assert command("compare", "said.gwr", "did.gwr")["agreed_steps"] == 4


def test_a_change_on_one_rank_is_placed():
    lay_out({"fault": "."})
    predict(DDP, "--ranks", 3, "--steps", 3, "--stock", "--torch", "2.11")
    lay_out({"fault": ""})
    result = replay()
    assert (result["verdict"], result["first_difference"], result["tensors"]) == ("fail", 3, ["rank 1"])


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        (2, "rank-died", "Rank 1 was ended by signal 9"),
        (3, "script-error", "Rank 1: "),
        (4, "rank-lost", "Rank 0: "),
    ],
)
def test_a_dead_rank_ends_the_run_by_name_and_its_steps_are_kept(fault, code, words):
    lay_out({"fault": "." * fault, "train.py": DDP})
    result = command("predict", "train.py", "--for", "h100", "--ranks", 2, "--out", "cut.gwr")
    assert (*outcome(result), words in said(result)) == ("error", code, True)
    assert [*read_receipt("cut.gwr").steps] == [1, 2]


@pytest.mark.parametrize("kernels", [(), ("--stock", "--torch", "2.11")], ids=["pinned", "stock"])
def test_sums_are_added_in_rank_order_and_each_collective_gives_its_due(kernels):
    lay_out({"fault": ""})
    script = f"""{START}
def own(*values): return torch.tensor(values, device=rank)
# In any other order, the first of these sums is not zero or the second is not one.
dist.all_reduce(x := own([1.0, 2.0**24, -(2.0**24)][rank], [2.0**24, -(2.0**24), 1.0][rank]))
assert x.tolist() == [0, 1], x
dist.all_reduce(x := own(rank), dist.ReduceOp.MAX), dist.broadcast(y := own(rank), 1)
dist.all_gather_into_tensor(z := own(9, 9, 9), own(rank))
dist.reduce_scatter_tensor(w := own(9), own(1, 2, 3))
assert torch.cat([x, y, z, w]).tolist() == [2, 1, 0, 1, 2, 3 * rank + 3]
dist.gather_object("a" * rank, words := None if rank else [0] * 3)
dist.scatter(x, None if rank else [own(5), own(6), own(7)], 0)
pair = dist.new_group([0, 2])
rank == 1 or dist.all_reduce(x, group=pair)
assert (x.item(), words) == ([12, 6, 12][rank], None if rank else ["", "a", "aa"])
assert (dist.get_backend(), torch.cuda.device_count()) == ("nccl", 3)
"""
    assert predict(script, "--ranks", 3, *kernels)["reads"] == 9


def test_one_rank_and_data_parallel_need_no_option():
    lay_out({"fault": ""})
    script = DDP.replace('int(os.environ["LOCAL_RANK"])', "0")
    predict(script)
    predict(
        script.replace(
            "parallel.DistributedDataParallel(model, [device], find_unused_parameters=True)",
            "DataParallel(model)",
        ),
        out="other.gwr",
    )
    one, other = map(read_receipt, ("said.gwr", "other.gwr"))
    assert (one.steps[4].root, one.names[0]) == (other.steps[4].root, "unused")
    assert replay(name="other.gwr")["verdict"] == "pass"


def test_inspect_runs_a_script_of_torchruns_as_its_only_rank():
    lay_out({"fault": "", "train.py": DDP})
    assert command("inspect", "train.py")["steps"] == 2


@pytest.mark.parametrize(
    ("script", "options", "code"),
    [
        (DDP, (), "no-ranks"),
        (START.replace('"nccl"', '"gloo", world_size=2, rank=0'), (), "several-gpus"),
        (f"{START}dist.send(torch.ones(1), 1 - rank)", ("--ranks", 2), "unsupported-operator"),
        (DDP, ("--ranks", 0), "bad-usage"),
        (DDP, ("--ranks", 1000), "bad-usage"),
        (DDP, ("--ranks", 2, "--save-every", 1), "bad-usage"),
    ],
    ids=range(6),
)
def test_bad_usage(script, options, code):
    lay_out({"fault": "", "train.py": script})
    assert outcome(command("predict", "train.py", "--for", "h100", *options)) == ("error", code)


def test_a_default_device_of_any_ranks_number_is_the_ranks_own_card(monkeypatch):
    torch = pytest.importorskip("torch")
    from gpuwitness.runtime.ranks.card_names import as_any_ranks_card

    for name, value in variables_of(Place(1, 2, False, "")).items():
        monkeypatch.setenv(name, value)
    with as_any_ranks_card(), torch.device("cuda:1"):
        assert torch.get_default_device() == torch.device("cuda:0")
    with as_any_ranks_card(), torch.device("meta"):
        assert torch.ones(1).is_meta


@pytest.mark.gpu
def test_a_stock_rank_trains_on_a_default_device_of_its_number(real_device, as_shipped):
    script = f"""{START}
with torch.device(f"cuda:{{rank}}"):
    weight = torch.nn.Parameter(torch.ones(4))
    (weight * torch.full((4,), rank + 1.0)).sum().backward()
dist.all_reduce(weight.grad)
torch.optim.SGD([weight], 0.25).step()
assert (weight.is_cuda, weight.tolist()) == (True, [0.25] * 4)
"""
    lay_out({"fault": "", "train.py": script})
    result = gpuwitness.record("train.py", stock=True, ranks=2, out="did.gwr")
    assert (result.verdict, result.steps, result.ranks) == ("pass", 1, 2)
