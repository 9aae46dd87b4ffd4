import itertools
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwitness.core.clock import ModelledClock
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.home import home
from gpuwitness.core.policy import Policy, load_policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Verdict, verdict_of, worst


def test_exit_codes():
    codes = {verdict.value: verdict.exit_code for verdict in Verdict}
    assert codes == {"pass": 0, "fail": 1, "error": 2, "degraded": 3, "inconclusive": 4}


def test_the_worst_verdict_wins():
    order = map(Verdict, ["fail", "degraded", "error", "inconclusive", "pass"])
    for worse, better in itertools.combinations(order, 2):
        assert worst([worse, better]) is worst([better, worse]) is worse
    assert verdict_of([Finding("note", "")]) is verdict_of([]) is Verdict.PASS


def test_an_error_keeps_its_code_across_processes():
    error = pickle.loads(pickle.dumps(WitnessError("code", "Do this.")))
    assert (str(error), error.finding) == ("Do this.", Finding("code", "Do this.", Verdict.ERROR))


def test_modelled_time_moves_only_when_told():
    clock = ModelledClock()
    clock.sleep(1.5)
    assert clock.now_ns() == clock.now_ns() == 1_500_000_000


def test_home_can_be_moved(monkeypatch):
    monkeypatch.setenv("GPUWITNESS_HOME", "/elsewhere")
    assert home() == Path("/elsewhere")
    monkeypatch.setenv("GPUWITNESS_HOME", "")
    assert home().name == "gpuwitness"


def test_escapes_and_direction_marks_are_disarmed():
    assert printable(" a\x1b[2J\r\n b\u202e\ud800") == "a\ufffd[2J b\ufffd\ufffd"


@given(st.text(), st.integers(1, 20))
def test_any_text_becomes_one_short_printable_line(text, most):
    line = printable(text, most)
    assert line.isprintable()
    assert len(line) <= most


@pytest.fixture(scope="module")
def policy_from(tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "policy.toml"

    def load(data):
        path.write_bytes(data)
        return load_policy(path)

    return load


def test_the_default_policy(policy_from):
    assert load_policy(None) == policy_from(b"") == Policy(0.80, 0.55, 0.88)


@pytest.mark.parametrize(
    "text",
    [
        "measured_rate = 0.9",
        "\ufeffmeasured_rate = 0.9\r\n",
        "\n# Ours\n\t Measured-Rate=0.90  # strict\n\n",
        'measured_rate = "0.9"',
    ],
)
def test_a_policy_is_read_as_people_save_it(policy_from, text):
    assert policy_from(text.encode()) == Policy(measured_rate=0.9)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"capacity = 88", "<= 1"),
        (b"capacity = nan", "capacity`"),
        (b"capacity = true", "got `bool`"),
        (b"capacity = 0,88", "line 1"),
        (b"capacity: 0.88", "line 1"),
        (b"capasity = 0.88", "unknown field `capasity`"),
        (b"[policy]\ncapacity = 0.88", "unknown field `policy`"),
        (b"capacity = 0.9\nCapacity = 0.1", "twice"),
        ("capacity = 0.88".encode("utf-16"), "can't decode"),
        (b"capacity = " + b"[" * 5000, "cannot be used"),
        (b"#" * 70_000, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_policy_names_the_cause(policy_from, data, cause):
    with pytest.raises(WitnessError, match=cause):
        policy_from(data)


def test_an_absent_policy_is_not_the_default(tmp_path):
    with pytest.raises(WitnessError, match="No such file"):
        load_policy(tmp_path / "absent.toml")


@given(st.dictionaries(st.sampled_from(["measured_rate", "datasheet_rate", "capacity"]), st.floats(0, 1)))
def test_any_shares_come_back_exactly(policy_from, settings):
    text = "".join(f"{name} = {share!r}\n" for name, share in settings.items())
    assert policy_from(text.encode()) == Policy(**settings)


@given(st.binary() | (st.floats().map(repr) | st.text()).map(lambda text: f"capacity = {text}".encode()))
def test_any_file_gives_a_sound_policy_or_a_message(policy_from, data):
    try:
        policy = policy_from(data)
    except WitnessError:
        return
    assert 0 <= policy.capacity <= 1


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", 'a = {{b = """\n#""", {} = 1}}'])
def test_a_long_dotted_key_is_refused_before_it_is_parsed(form, tmp_path, monkeypatch):
    monkeypatch.delattr("tomllib.loads")
    (tmp_path / "policy.toml").write_text(form.format("a." * 32_000 + "a"))
    with pytest.raises(WitnessError, match="over 64 dots"):
        load_policy(tmp_path / "policy.toml")
