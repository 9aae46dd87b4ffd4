"""The hosts file, as people type it and spreadsheets save it. No test here reaches a host."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwitness import WitnessError
from gpuwitness.features.fleet.listings import read_listings

CLEAN = [("sim:honest", 8, "H100 SXM"), ("exec:env", None, None)]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("hosts") / "hosts.txt"

    def read(text, expect=None):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_listings(path, expect)

    return read


def sold(listings):
    return [
        (each.label, each.expected and each.expected.count, each.expected and each.expected.models[0].name)
        for each in listings
    ]


@pytest.mark.parametrize(
    "text",
    [
        "sim:honest 8xH100\nexec:env\n",
        "\ufeffsim:honest\t8x h100 sxm\r\n\r\n  exec:env  \r\n\x1a",
        "# hosts\rSIM:Honest ,  8 \xd7 NVIDIA H100 80GB HBM3  # rack 4\rexec:env # mine",
        '"sim:honest";"8xH100";;\n"exec:env";;;\n;;;\n',
        "sim:honest\xa08xH100\nexec:env,\n",
        "#,target,expect\n#1,sim:honest,8xH100\n#old,sim:hangs\n#2,exec:env\n",
        "target,expect\nsim:honest,8xH100\nexec:env\n",
        "Hosts,,\n,,\nname,target,expect\na,sim:honest,8xH100\nb,exec:env\n",
        "## Hosts\nsim:honest 8xH100\n#hosts\nexec:env\n",
        "### SSH ###\n# target, expect\nsim:honest 8xH100\nexec:env\n",
        "Hostname,gpu_name\nsim:honest,8xH100\nexec:env\n",
        "ssh,GPU,Number of GPUs\nsim:honest,H100,8\nexec:env\n",
        "# of GPUs;URL;Model\n8;sim:honest;H100\n;exec:env\n",
        "host,expect,GPU #\nsim:honest,8xH100,8\nexec:env\n",
        "sep=;\r\nOur hosts;\r\n;\r\n Target ; EXPECT \r\nsim:honest ; 8xH100\r\n;\r\nexec:env;\r\n",
        'GPU\tNotes\tHost\t\n8xH100\t"two\nlines"\tsim:honest\t\n\t\texec:env\t\n',
        "ssh command,GPU model,GPUs\nsim:honest,H100,8.0\n# gone,,\nssh command,GPU model,GPUs\nexec:env,,\n",
        "\ufeffname,target,expect\na,sim:honest,8xH100\n\ufeffname,target,expect\nb,exec:env,\n",
        'name,target,expect\n# rack 4, "for now\na,sim:honest,8xH100\nb,exec:env\n',
        "Our rack\nHosts\nsim:honest\t8xH100\nHosts\nexec:env\n",
        'name,target,expect\n"two\nlines",sim:honest,8xH100\nb,exec:env\n',
        ",target,expect\n0,sim:honest,8xH100\n1,exec:env,\n",
        "| name | target | expect |\n|---|:--|---|\n| a | sim:honest | 8xH100 |\n| b | exec:env | |\n",
        "target,gpu model,Total GPUs,gpu_ram\nsim:honest,H100,8,16\nexec:env\n",
        "target,gpu,GPUs per node,machine id\nsim:honest,H100,8,1\nexec:env,,,4090\n",
    ],
)
def test_every_spelling_gives_the_same_hosts(read, text):
    assert sold(read(text)[0]) == CLEAN


@pytest.mark.parametrize(
    ("line", "target", "expect"),
    [
        ("ssh me@127.0.0.1 -p 22 H100", "ssh me@127.0.0.1 -p 22", "H100"),
        ("ssh -o Ciphers=a,b me@127.0.0.1, 8 H100", "ssh -o Ciphers=a,b me@127.0.0.1", "8 H100"),
        ('"exec:env A=1,2 4090" 2xH100', "exec:env A=1,2 4090", "2xH100"),
        ('"exec:env ""A=1 2"""', 'exec:env "A=1 2"', None),
        ("exec:env A='1, 2'; H100", "exec:env A='1, 2'", "H100"),
    ],
)
def test_a_target_keeps_its_own_spaces_and_commas(read, line, target, expect):
    assert [(each.target, each.expect) for each in read(line)[0]] == [(target, expect)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no host"),
        ("target,expect\n", "names no host"),
        ("sim:honest\n".encode("utf-16"), "not UTF-8"),
        ("sim:honest 8 \xd7 H100".encode("cp1252"), "not UTF-8"),
        ("sim:honest\nnonsense\n", "line 2: The target is in no known form"),
        ("sim:honset\n", "did you mean honest"),
        ("\nsim:honest 8xH1OO\n", "line 2: the expectation '8xH1OO' is not in the catalog"),
        ("exec:env 4090\n", "double quotes"),
        ("target,port\nexec:env,2222\n", "line 1: put the user and the port in the target"),
        ("target,expect,Expect\nexec:env,H100,A100\n", "two columns"),
        ("target,expect\n,H100\n", "line 2: its target is empty"),
        ("name,target\na,#N/A\n,#N/A\n", "line 2: The target is in no known form"),
        ("target,gpu,count\nexec:env,H100,n/a\n", "write a whole number"),
        ("target,count\nexec:env,8\n", "no model"),
        ("target,gpu,count\nexec:env,H100,8\nlocal,H100,\n", "line 3: its count is empty"),
        ("target,model,GPUs\nlocal,H100\n", "line 2: its count is empty"),
        pytest.param("local" + " " * 1_600_000 + "H100", "line 1: it is too long", id="a long gap"),
        pytest.param("a " * 4000, "line 1: no target stands", id="many words"),
        ("target,expect,count\nexec:env,8xH100,4\n", "expects 8 cards, but its count is 4"),
        ("target,GPU sold\nexec:env,H100\n", "if 'GPU sold' holds the cards sold"),
        ("exec:env, H100\nexec:env, A100\n", "line 2: line 1 has the same host with other cards"),
        ("target,name\nexec:env,a,b\n", "more cells"),
        ("1,sim:renamed\nname,target\nb,sim:honest\n", "line 1: it holds a host, but the header is line 2"),
        ("name,host\na,sim:renamed\nname,target\nb,sim:honest\n", "line 2: it holds a host"),
        ('name,target,notes\na,exec:env,"\nb,sim:renamed,"\n', "line 2: a quote is not closed"),
        ("name,,target\na,8xH100,sim:honest\n", "line 2: if '8xH100' is what was sold, title its column"),
        ("target,offer\nsim:honest,8xH100\n", "title its column 'expect'"),
        ("target,model,GPUs on offer\nsim:honest,H100,8\n", "title its column 'count'"),
        ("exec:env A=1   8x RTX A6000\n", "double quotes"),
        ("# name,target\na,sim:honest\n", "line 2: .* with no # before it"),
        ("target   expect\nsim:honest  8xH100\n", "line 1: .* tabs or bars between"),
        ('{"hosts": ["sim:honest"]}', "must be plain text"),
        ('target,name\nexec:env,"a\nsim:honest,b\n', "line 2: a quote is not closed"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, text, cause):
    with pytest.raises(WitnessError, match=cause):
        read(text)


def test_a_refusal_does_not_repeat_a_secret(read):
    with pytest.raises(WitnessError) as refused:
        read("ssh://me:hunter2@127.0.0.1\n")
    assert "hunter2" not in str(refused.value)


def test_a_host_written_twice_is_checked_once_unless_it_has_two_names(read):
    listings, notes = read("exec:env\n exec: env\n")
    assert (len(listings), notes[0].code) == (1, "repeated-hosts")
    assert len(read("name,target\na,exec:env\nb,exec:env\n")[0]) == 2
    assert len(read("ssh://me@localhost H100\nssh me@LocalHost h100\n")[0]) == 1


def test_a_host_in_a_row_that_starts_like_a_comment_is_not_lost_in_silence(read):
    listings, (note,) = read("name,target\n# rack 4\n#A17,sim:renamed\n#4711,sim:honest\n")
    assert ([each.name for each in listings], note.code) == (["#4711"], "commented-hosts")
    assert "1, from line 3" in note.message


def test_the_default_expectation_fills_gaps_and_unread_columns_are_named(read):
    listings, notes = read("target,expect,Sold as\nsim:honest,8xH100,x\nexec:env,,x\n", "2xH100")
    assert [each.expected.count for each in listings] == [8, 2]
    assert "'Sold as'" in notes[0].message
    assert read("target,count\nexec:env,4\n", "H100")[0][0].expected.count == 4


@given(st.lists(st.sampled_from([*'\n\r\t ,;|"#\0', "target", "expect", "sim:honest", "exec:env", "H100"])))
def test_any_file_gives_hosts_or_a_message(read, pieces):
    try:
        listings, code = read("".join(pieces))[0], None
    except WitnessError as error:
        listings, code = [], error.code
    assert code == "bad-hosts" or all(each.label.startswith(("sim:", "exec:")) for each in listings)


ROW = st.tuples(
    st.sampled_from(["a", "#a", '"a', "name"]), st.sampled_from(["", "x", '"', '"x', 'x"', '"x"'])
)


@given(st.lists(ROW, min_size=1, max_size=6), st.lists(st.integers(0, 6), min_size=1, max_size=2))
def test_no_stray_quote_or_header_loses_a_host_in_silence(read, rows, headers):
    lines = [f"{name},sim:honest@{at},{note}" for at, (name, note) in enumerate(rows)]
    for at in headers:
        lines.insert(at, "name,target,notes")
    try:
        targets = {each.target for each in read("\n".join(lines))[0]}
    except WitnessError:
        return
    assert targets == {f"sim:honest@{at}" for at, (name, _) in enumerate(rows) if name != "#a"}


def test_under_a_heading_a_command_still_ends_before_its_cards(read):
    (listing,) = read("Hosts\nexec:env A=1\t8xH100\n")[0]
    assert (listing.target, listing.expect) == ("exec:env A=1", "8xH100")


def test_an_empty_count_is_fine_where_the_model_has_one_and_a_row_with_neither_is_pointed_out(read):
    listings, notes = read("target,gpu,count\nexec:env,8xH100,\nlocal,,\n")
    assert (listings[0].expected.count, [note.code for note in notes]) == (8, ["nothing-expected"])


def test_space_around_a_line_is_passed_over_however_much(read):
    space = " " * 1_600_000
    assert sold(read(f"{space}\n{space}exec:env,8xH100{space}")[0]) == [("exec:env", 8, "H100 SXM")]
