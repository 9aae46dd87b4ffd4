from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwitness.catalog import identify, models, parse_expect, profile_for
from gpuwitness.catalog.models import load
from gpuwitness.core.errors import WitnessError

H100S = ["H100 SXM", "H100 PCIe", "H100 NVL"]


def test_every_figure_names_a_source_and_every_source_is_used():
    used = {key for m in models() for key in (m.sources.memory, m.sources.tflops, m.sources.bandwidth)}
    assert used == load().sources.keys()


def test_only_probed_cards_are_held_to_the_narrow_margin():
    assert [model.name for model in models() if model.measured] == ["H100 SXM", "H200 SXM"]


def test_only_designs_with_fp8_have_its_rate():
    for model in models():
        assert (model.fp8_tflops is None) == (model.profile in ("volta", "turing", "ampere"))


def test_the_manual_shows_the_catalog():
    page = (Path(__file__).parents[2] / "docs" / "catalog.md").read_text()
    for m in models():
        sizes = ", ".join(map(str, m.memory_sizes_mib))
        rates = f"{m.tflops:g} | {m.fp8_tflops or 0:g} | {m.bandwidth_gbs:g}".replace("| 0 |", "| none |")
        assert f"| {m.name} | {m.profile or 'unknown'} | {sizes} | {rates} |" in page


@pytest.mark.parametrize("model", models(), ids=lambda model: model.name)
def test_a_model_is_found_by_each_of_its_names(model):
    assert model in parse_expect(model.family).models
    assert parse_expect(model.name).models[0] is model
    for name in model.reported_names:
        assert model in parse_expect(f"2x {name}").models
        for size in model.memory_sizes_mib:
            assert identify(name, size) is identify(name.removeprefix("NVIDIA ").upper(), size - 600) is model


@pytest.mark.parametrize(
    ("name", "memory_mib"),
    [
        ("NVIDIA H100 80GB HBM3", 40_000),
        ("NVIDIA H100 80GB HBM3 MIG 7g.80gb", 81_000),
        ("NVIDIA GeForce RTX 4090", 49_140),
        ("NVIDIA GeForce RTX 4090 D", 24_564),
        ("NVIDIA L40", 46_068),
        ("NVIDIA H100 80GB HBM3", float("nan")),
        ("", 0),
    ],
)
def test_a_near_name_or_size_is_another_card(name, memory_mib):
    assert identify(name, memory_mib) is None


def test_only_known_capabilities_have_a_profile():
    capabilities = [(7, 0), (7, 5), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0), (6, 1)]
    expected = ["volta", "turing", "ampere", "ada", "hopper", "blackwell", None, None]
    assert [profile_for(capability) for capability in capabilities] == expected


@pytest.mark.parametrize(
    ("text", "count", "names"),
    [
        ("8xH100", 8, H100S),
        ("h100", None, H100S),
        ("8 H100s", 8, H100S),
        ("H100:8", 8, H100S),
        ("H100 x 8", 8, H100S),
        ("\uff18\uff58\uff28100\u00a0", 8, H100S),
        ("8x h100 sxm", 8, ["H100 SXM"]),
        ("8 \N{MULTIPLICATION SIGN} NVIDIA H100 80GB HBM3", 8, ["H100 SXM"]),
        ("8x H100 (80 GB SXM5)", 8, ["H100 SXM"]),
        ("8x H100 SXM5 80 GiB", 8, ["H100 SXM"]),
        ("H100_SXM", None, ["H100 SXM"]),
        ("1x H100 80GB", 1, ["H100 SXM", "H100 PCIe"]),
        ("2*a100-40gb", 2, ["A100 SXM 40GB", "A100 PCIe 40GB"]),
        ("4090", None, ["RTX 4090"]),
        ("4090x2", 2, ["RTX 4090"]),
        ("2x4090", 2, ["RTX 4090"]),
        ("rtx4090", None, ["RTX 4090"]),
        ("4090 24GB", None, ["RTX 4090"]),
        ("4xL4", 4, ["L4"]),
        ("l40s", None, ["L40S"]),
    ],
)
def test_expect_is_read_as_people_type_it(text, count, names):
    expectation = parse_expect(text)
    assert (expectation.count, [model.name for model in expectation.models]) == (count, names)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("8xH1OO", "write '8x H100' if you meant"),
        ("H100 40GB", "one of H100 SXM, H100 PCIe"),
        ("8H100", "a count, an x and one of H100 SXM"),
        ("1xA6000", "or leave --expect out"),
        ("V100S", "not in the catalog"),
        ("L40", "not in the catalog"),
        ("RTX 4090 D", "not in the catalog"),
        ("0xH100", "no cards"),
        ("4xH100 + 4xA100", "more than one model"),
        ("", "write it like 8xH100"),
        ("9" * 5000 + "xH100", "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistyped_expect_says_what_to_do(text, advice):
    with pytest.raises(WitnessError, match=advice):
        parse_expect(text)


@given(
    st.sampled_from(models()),
    st.integers(1, 999),
    st.sampled_from(
        ["{}x{}", "{} X {}", "{} {}", " {} \N{MULTIPLICATION SIGN} {}\r\n", "{1} x{0}", "{1}:{0}"]
    ),
    st.sampled_from([str.lower, str.upper]),
    st.sampled_from([" ", "-", "_", ""]),
)
def test_any_spelling_gives_the_same_count_and_model(model, count, form, case, gap):
    expectation = parse_expect(form.format(count, case(model.name).replace(" ", gap)))
    assert (expectation.count, expectation.models[0]) == (count, model)


@given(st.text() | st.lists(st.sampled_from([*"x*: -8\u0663\x1b", "h100", "rtx", "4090", "gb"])).map("".join))
def test_any_text_is_read_or_refused_in_one_printable_line(text):
    try:
        shown = parse_expect(text).text
    except WitnessError as error:
        shown = error.message
    assert shown.isprintable()
