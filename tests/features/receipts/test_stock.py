"""Receipts on stock kernels, held to those that a real H100 made."""

import shutil
from pathlib import Path

import pytest
from features.receipts.user import command, outcome, said, signed_again
from msgspec.structs import replace

import gpuwitness
from gpuwitness.features.receipts.events import Library, Setup, Step
from gpuwitness.features.receipts.receipt import read_receipt
from gpuwitness.runtime.stock.notes import Kernels

pytestmark = pytest.mark.usefixtures("empty_folder")

DEMO = Path(gpuwitness.__file__).with_name("cli") / "demo" / "samples"
EXAMPLES = Path(__file__).parents[3] / "examples"
# A file's size says what goes wrong, so that the script and all that it reads stay as they were.
SCRIPT = """
import os, torch
fault = {3: "bit", 4: "rate", 5: "token"}.get(os.stat("fault").st_size)
torch.manual_seed(1)
model = torch.nn.Sequential(torch.nn.Embedding(64, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 64)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for step in range(1, 7):
    tokens = torch.randint(64, (33,))
    if step == 4:
        tokens[5] ^= fault == "token"
        optimizer.param_groups[0]["lr"] *= 1.001 if fault == "rate" else 1
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(tokens[:-1].cuda()), tokens[1:].cuda())
    loss.backward()
    loss.item()
    optimizer.step()
    optimizer.zero_grad()
    if step == 3:
        model[2].bias.data.view(torch.int32)[7] ^= 1 << 12 if fault == "bit" else 0
"""


def predict(*options, fault="", script=SCRIPT, card="h100", out="said.gwr"):
    Path("train.py").write_text(script), Path("fault").write_text(fault)
    return command("predict", "train.py", "--stock", "--for", card, "--torch", "2.11", "--out", out, *options)


@pytest.mark.parametrize(
    ("fault", "verdict"), [("bit", "fail"), ("token", "inconclusive"), ("rate", "inconclusive")]
)
def test_a_change_is_caught_and_placed(fault, verdict):
    """A token and a rate are inputs, so the runs were not asked the same."""
    predict(fault=fault)
    Path("fault").write_text("")
    result = command("replay", "said.gwr", "--script", "train.py")
    assert (result["verdict"], result["first_difference"]) == (verdict, 4)
    assert fault != "bit" or "2.bias" in result["tensors"]


def test_segments_are_redone_from_saved_states():
    predict("--save-every", 2, fault="bit")
    Path("fault").write_text("")
    result = command("replay", "said.gwr", "--script", "train.py", "--segments", 3)
    assert [each["verdict"] for each in result["segments"]] == ["pass", "fail"]


def edited(edit):
    """The demo's real receipt with a false third step, and with this machine's libraries."""
    shutil.copy(DEMO / "stock.gwr", "said.gwr"), shutil.copy(DEMO / "train.py", "train.py")

    def falsify(event):
        if isinstance(event, Step) and event.number == 3:
            event = replace(event, root="0" * 64)
        return [] if isinstance(event, Library) else [edit(event)]

    signed_again(falsify, out="false.gwr")
    return command("replay", "false.gwr", "--script", "train.py")


def with_kernels(**changes):
    return lambda event: replace(event, **changes) if isinstance(event, Kernels) else event


def with_stock(**changes):
    return lambda event: (
        replace(event, stock=replace(event.stock, **changes)) if isinstance(event, Setup) else event
    )


@pytest.mark.parametrize(
    ("edit", "doubt"),
    [
        (with_kernels(), None),
        (with_kernels(calls={}), "unconfirmed"),
        (with_kernels(unconfirmed=("aten.mm.default",)), "unconfirmed"),
        (with_kernels(unrepeatable=("aten.put_.default",)), "unrepeatable"),
        (with_stock(cublas="13.4.0"), "other-version"),
        (with_stock(cuda="13.2"), "other-version"),
        (with_stock(torch="2.14"), "other-version"),
        (with_stock(sms=114), "other-version"),
        (with_stock(host="aarch64"), "other-card"),
    ],
)
def test_a_difference_from_a_real_card_accuses_only_if_all_was_confirmed(edit, doubt):
    result = edited(edit)
    assert result["first_difference"] == 3
    assert outcome(result) == (("inconclusive", "step-differs", doubt) if doubt else ("fail", "step-differs"))


def test_another_sm_count_is_named_and_does_not_accuse():
    script = SCRIPT.replace("loss.item()", "model[2].bias.grad += torch.rand(1 << 19, device='cuda')[-64:]")
    predict(script=script), predict(script=script, card="H100 PCIe", out="pcie.gwr")
    result = command("compare", "said.gwr", "pcie.gwr")
    assert outcome(result) == ("inconclusive", "step-differs", "other-card")
    assert "132 SMs, and this run for 114 SMs" in said(result)


def test_a_pinned_receipt_is_not_held_to_a_stock_one():
    predict()
    command("predict", "train.py", "--for", "h100", "--out", "pinned.gwr")
    result = command("compare", "said.gwr", "pinned.gwr")
    assert (result["verdict"], "--stock" in said(result)) == ("inconclusive", True)


def test_a_cpu_refuses_a_compiled_run_by_name():
    script = EXAMPLES / "training" / "compiled.py"
    with pytest.raises(gpuwitness.WitnessError, match=r"cannot follow torch\.compile; .* --gpu"):
        gpuwitness.replay(EXAMPLES / "receipts" / "stock" / "h100" / "compiled.gwr", script=script)
    with pytest.raises(gpuwitness.WitnessError, match=r"cannot follow torch\.compile"):
        gpuwitness.predict(script, card="h100", stock=True)


def test_a_refusal_that_the_script_catches_still_ends_the_run():
    caught = "import torch\ntry: torch.eye(3).cuda().inverse()\nexcept Exception: pass\n"
    result = predict(script=caught + SCRIPT)
    assert (result["verdict"], "linalg_inv" in said(result)) == ("error", True)


def test_an_unusual_product_needs_a_receipt_of_the_card():
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    script, receipt = EXAMPLES / "training" / "bert.py", EXAMPLES / "receipts" / "stock" / "h100" / "bert.gwr"
    with pytest.raises(
        gpuwitness.WitnessError, match=r"bf16 product of 8 x 256 by 256 x 2 .* `predict --for`"
    ):
        gpuwitness.predict(script, card="h100", stock=True)
    gpuwitness.predict(script, card=str(receipt), stock=True, steps=1, out="said.gwr")
    assert read_receipt("said.gwr").steps[1].root == read_receipt(receipt).steps[1].root


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--for", "h100", "--torch", "2.11"], "--torch goes with --stock"),
        (["--for", "h100", "--stock", "--torch", "2.4"], "from 2.11 on"),
        (["--for", "a100", "--stock"], "modelled for the H100 and H200"),
        (["--for", DEMO / "receipt.gwr", "--stock"], "not of stock kernels"),
    ],
)
def test_a_wrong_target_is_named(options, words):
    assert words in said(command("predict", DEMO / "train.py", *options))


@pytest.mark.parametrize("order", ["mma16 split0", "fma ways99999x1", "\x1b[2J", "mma7"])
def test_a_strangers_order_is_refused(order):
    from gpuwitness.runtime.operators.stock.orders import order_named

    with pytest.raises(gpuwitness.WitnessError, match="unknown order") as refusal:
        order_named(order)
    assert "\x1b" not in refusal.value.message
