"""The evidence that real cards gave, held to this CPU."""

import itertools
import runpy
from pathlib import Path

import pytest
from stored import verify_stored

import gpuwitness
from gpuwitness.features.receipts.receipt import read_receipt
from gpuwitness.features.receipts.segments.sampling import pick

EXAMPLES = Path(__file__).parents[1] / "examples"
RECORDS = sorted((EXAMPLES / "records").glob("*.gwr"))
RECEIPTS = [
    path
    for path in sorted((EXAMPLES / "receipts").glob("**/h*/*.gwr"))
    if (path.parents[1] / "predicted" / path.name).exists()
]
STEPS = {"gpt": 300, "llama": 10, "resnet": 10, "large": 3}
# By a record's name, less its card: the verdict, and a finding that it must have.
DUE = {
    "check": ("pass", "intact"),
    "bench": ("pass", "repaired"),
    "twice": ("degraded", "cards-worth"),
    "spilled": ("degraded", "alarm"),
    "watch": ("pass", "intact"),
    "identify": ("pass", "not-authentication"),
    "probe": ("pass", "intact"),
    "soak": ("pass", "intact"),
    "null-space": ("fail", "large-residual"),
    "bad-attention": ("fail", "large-residual"),
    "bad-atomics": ("fail", "large-residual"),
}


def named(path):
    return str(path.relative_to(EXAMPLES).with_suffix(""))


@pytest.mark.parametrize("path", RECORDS, ids=named)
def test_a_real_cards_record_gets_its_verdict(path):
    verdict, code = DUE[path.stem.rpartition("-")[0]]
    result = verify_stored(path)
    assert (result.verdict, result.simulated) == (verdict, False)
    assert {code, "intact"} <= {finding.code for finding in result.findings}


def test_a_real_cards_second_version_of_the_rounds_proves_what_it_did():
    result = gpuwitness.verify(EXAMPLES / "records" / "check-h200.gwr", key=EXAMPLES / "signers.pub")
    proven = result.cards[0].proven
    assert (proven.tflops, proven.bandwidth_gbs, proven.memory_gib) == (613.572, 4172.326, 134.749)
    assert [finding.code for finding in result.findings] == ["intact"]


def test_the_examples_stay_small():
    assert sum(path.stat().st_size for path in EXAMPLES.rglob("*") if path.is_file()) < 12_000_000


def test_a_real_card_was_found_again():
    (card,) = verify_stored(EXAMPLES / "records" / "identify-h200.gwr").cards
    assert (card.identity.outcome, card.identity.readouts["lost_cycles"]) == ("same-card", 0.984)


def test_one_real_card_shows_that_an_operator_varies_and_three_that_it_identifies():
    paths = sorted((EXAMPLES / "leaks").glob("*.gwr"))
    alone = verify_stored(paths[0])
    assert (alone.verdict, alone.simulated, alone.operators[0].stock.shown) == ("pass", False, "varies")
    pooled = runpy.run_path(str(EXAMPLES.with_name("benchmarks") / "leaks.py"))["pooled"](paths, False)
    identifying = [each.name for each in pooled.operators if each.stock.shown == "identifies"]
    assert identifying == ["index_add", "scatter_add", "index_add_ordinary_inputs"]


@pytest.mark.parametrize("path", RECEIPTS, ids=named)
def test_a_real_card_trained_as_predicted_at_every_step(path):
    said, did = map(read_receipt, (path.parents[1] / "predicted" / path.name, path))
    assert (said.setup.machine, did.setup.against) == ("CPU", said.root)
    assert path.parent.name.upper() in did.setup.machine
    assert said.steps == did.steps
    assert len(did.steps) == STEPS[path.stem]
    assert path.stat().st_size < 300_000


@pytest.mark.parametrize("name", ["gpt", "llama", "resnet"])
def test_this_cpu_redoes_a_real_cards_first_steps(name):
    """The H200's steps are the same, since both cards' are the prediction's."""
    path = EXAMPLES / "receipts" / "h100" / f"{name}.gwr"
    result = gpuwitness.replay(path, script=EXAMPLES / "training" / f"{name}.py", steps=2)
    assert (result.verdict, result.agreed_steps) == ("pass", 2)


@pytest.mark.parametrize(("name", "steps"), [("gpt", 2), ("llama", 2), ("bert", 3), ("lora", 3)])
def test_this_cpu_follows_a_real_cards_stock_kernels(name, steps):
    path = EXAMPLES / "receipts" / "stock" / "h100" / f"{name}.gwr"
    result = gpuwitness.replay(path, script=EXAMPLES / "training" / f"{name}.py", steps=steps)
    assert (result.verdict, result.agreed_steps) == ("pass", steps)


@pytest.mark.parametrize(
    "name", ["h100/gpt", "h200/gpt", "h100/llama", "h200/llama", "h100/bert", "h100/lora"]
)
def test_a_real_card_confirmed_every_stock_kernel(name):
    recorded = verify_stored(EXAMPLES / "receipts" / "stock" / f"{name}.gwr")
    assert (recorded.unfollowed, recorded.unconfirmed, recorded.unrepeatable) == ((), (), ())
    assert len(recorded.confirmed) > 30


def test_this_cpu_redoes_a_segment_of_a_real_cards_long_run():
    """Only the states of the second segment are kept, so the seed is one that picks it."""
    path = EXAMPLES / "receipts" / "long" / "gpt-h100.gwr"
    root, starts = read_receipt(path).root, [*range(0, 2000, 100)]
    seed = next(seed for seed in map(str, itertools.count()) if pick(root, seed, starts, 1) == [100])
    result = gpuwitness.replay(path, script=EXAMPLES / "training" / "gpt.py", segments=1, seed=seed)
    assert result.verdict == "pass"
    assert [(each.first_step, each.last_step) for each in result.segments] == [(101, 200)]


@pytest.mark.parametrize("path", sorted((EXAMPLES / "receipts").glob("*/recorded/*.gwr")), ids=named)
def test_a_real_card_gave_a_cpus_outputs_and_ranks(path):
    said = path.parents[1] / "predicted" / path.name
    assert [read_receipt(each).setup.machine for each in (said, path)] == ["CPU", "NVIDIA H200"]
    result = gpuwitness.compare(said, path, key=EXAMPLES / "signers.pub")
    assert (result.verdict, result.unconfirmed_outputs) == ("pass", ())
    assert result.agreed_steps == 10 if path.parts[-3] == "ranks" else result.agreed_reads > 10


@pytest.mark.parametrize("name", ["pinned-2", "stock-3"])
def test_this_cpu_redoes_a_real_cards_ranks(name):
    path = EXAMPLES / "receipts" / "ranks" / "recorded" / f"{name}.gwr"
    result = gpuwitness.replay(path, script=EXAMPLES / "training" / "ddp.py")
    assert (result.verdict, result.agreed_steps) == ("pass", 10)
