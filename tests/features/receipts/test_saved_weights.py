"""verify --weights passes what the run itself wrote at its end, and nothing else."""

import json
from pathlib import Path

import pytest
from features.receipts.user import MODEL, command, outcome, predict, replay
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("empty_folder")

FORMS = f"""{MODEL}
from safetensors.torch import save_file
average = torch.optim.swa_utils.AveragedModel(model)
for number in range(3):
    step(torch.rand(4)), average.update_parameters(model)
    if number == 0:
        save_file(model.state_dict(), "early.safetensors")
save_file(model.state_dict(), "plain.safetensors")
save_file(average.module.state_dict(), "ema.safetensors")
save_file({{k: v.bfloat16() for k, v in model.state_dict().items()}}, "half.safetensors")
save_file({{f"old.{{k}}": v for k, v in model.state_dict().items()}}, "renamed.safetensors")
"""
VIT = """
import peft, torch, transformers
sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=8)
base = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, patch_size=4)).cuda()
model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear"))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(2, 3, 8, 8).cuda(), labels=torch.tensor([0, 1]).cuda()).loss.backward()
optimizer.step()
model.save_pretrained("adapter")
model.merge_and_unload().save_pretrained("vit")
"""


def verified(path):
    return outcome(command("verify", "said.gwr", "--weights", path))


def test_an_average_an_export_and_renamed_keys_pass_as_the_run_wrote_them():
    predict(FORMS)
    assert verified("early.safetensors") == ("inconclusive", "earlier-weights")
    assert replay("--weights", "ema.safetensors")["verdict"] == "pass"
    for name in ("plain", "ema", "half", "renamed"):
        assert verified(f"{name}.safetensors") == ("pass",)
        save_file({key: -x for key, x in load_file(f"{name}.safetensors").items()}, "false.safetensors")
        assert verified("false.safetensors") == ("fail", "other-weights")


def test_hugging_faces_files_pass_only_with_the_configs_that_the_run_wrote():
    pytest.importorskip("peft")
    predict(VIT)
    for weights, name, edit in (
        ("vit/model.safetensors", "vit/config.json", {"hidden_act": "relu"}),
        ("adapter/adapter_model.safetensors", "adapter/adapter_config.json", {"lora_alpha": 800}),
    ):
        config = json.loads(Path(name).read_text())
        Path(name).write_text(json.dumps(config))
        assert verified(weights) == ("pass",)
        Path(name).write_text(json.dumps(config | edit))
        assert verified(weights) == ("fail", "other-config")
    Path(name).unlink()
    assert verified(weights) == ("inconclusive", "no-config")
