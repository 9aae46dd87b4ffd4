"""What is typed at a host to turn a shell into a worker.

It all goes down standard input, never in arguments: transports differ in how they quote those, and some drop
them. The host marks each step with `<TOKEN:event detail>`. Terminals echo, so no script holds a whole mark.
"""

import shlex

OLDEST_PYTHON = (3, 9)

# The exit status grades an interpreter: 10 is too old, and from 20 up it says which modules it has.
# The working folder comes off the path, where a user's `random.py` or `torch/` would mislead.
_GRADE = (
    "import sys; sys.version_info < {oldest} and sys.exit(10); sys.path[:] = filter(None, sys.path); "
    "from importlib.util import find_spec as has; sys.exit(20 + {score})"
)
_SCORE_FOR_CARDS = '2 * bool(has("nvidia")) + bool(has("torch"))'
_SCORE_FOR_SIMULATION = '3 * bool(has("gpuwitness"))'

_LOAD = (
    "import sys; sys.path[:] = filter(None, sys.path); import json, os, tty, zlib; "
    "token, size = sys.argv[1:]; os.isatty(0) and tty.setraw(0); "
    'os.write(1, ("<%s:python>" % token).encode()); '
    "bundle = json.loads(zlib.decompress(sys.stdin.buffer.read(int(size)))); "
    'boot = {"__name__": "boot"}; exec(compile(bundle["files"]["worker/boot.py"], "boot.py", "exec"), boot); '
    'boot["main"](bundle, token)'
)

# Each line ends where a space can follow, because the whole is sent as one line.
# Most .bashrc files return at once unless bash is interactive. Some exit, ask a question or start a daemon
# that keeps the output open: hence the trap, the empty input, the time limit and the break.
_FUNCTIONS = r"""
best=; grade=0;
try() {
  [ $grade -lt 23 ] && [ -f "$1" ] && [ -x "$1" ] || return 0;
  "$1" -c "$grader" </dev/null >/dev/null 2>&1; status=$?;
  case $status in 10|2[0-3]) if [ $status -gt $grade ]; then best=$1; grade=$status; fi;; esac;
};
try_path() {
  rest=$PATH:;
  while [ -n "$rest" ]; do
    folder=${rest%%:*}; rest=${rest#*:};
    for name in "$@"; do
      if [ -f "$folder/$name" ]; then try "$folder/$name"; break; fi;
    done;
  done;
};
read_bashrc() {
  [ -t 0 ] && limit="setsid -w" || limit=;
  command -v timeout >/dev/null && limit="$limit timeout -s KILL 10";
  said=$(printf '%s\n' 'trap "echo; echo \"gw-path=\$PATH\"; echo \"gw-libs=\$LD_LIBRARY_PATH\"" EXIT'
    '. /etc/profile </dev/null' 'PATH=$PATH:$gw_path' '. ~/.bashrc </dev/null' exit |
    gw_path=$PATH HISTFILE=/dev/null $limit bash --norc --noediting -i +m 2>/dev/null |
    while read -r line; do
      case $line in gw-path=*) printf '%s<gw>' "$line";; gw-libs=*) printf '%s<gw>' "$line"; break;; esac;
    done);
  case $said in gw-path=?*gw-libs=*)
    path=${said#gw-path=}; libs=${said#*gw-libs=}; PATH=${path%%<gw>*}:$PATH; libs=${libs%%<gw>*};
    [ -z "$libs" ] || export LD_LIBRARY_PATH="$libs";;
  esac;
};
"""
_SEARCH = """
try "$GPUWITNESS_VERIFIER_PYTHON";
if [ $grade -lt 22 ]; then
  read_bashrc; try_path python3 python;
  for place in "$VIRTUAL_ENV" "$CONDA_PREFIX" /opt/conda /opt/venv /venv /venv/* "$HOME"/.venv "$HOME"/venv
    "$HOME"/miniconda3 "$HOME"/miniforge3 "$HOME"/anaconda3; do
    [ -z "$place" ] || try "$place/bin/python3";
  done;
fi;
[ $grade -ge 20 ] || for minor in 14 13 12 11 10 9; do try_path python3.$minor; done;
"""
_NAMED = """
case $wanted in "~/"*) try "$HOME/${wanted#??}";; */*) try "$wanted";;
*) read_bashrc; try "$(command -v "$wanted")";; esac;
"""
_RUN = """
case $grade in
  0) printf '<%s:no-python>' $token; exit 1;;
  10) printf '<%s:old-python %s>' $token "$("$best" -V 2>&1)"; exit 1;;
esac;
exec "$best" -c "$loader" $token $size
"""


def greeting(token: str) -> bytes:
    """Turns any shell into a POSIX one that runs only lines with the token, so it is safe to send again."""
    return (
        f' exec /bin/sh -c \'stty raw -echo 2>/dev/null; printf "<%s:shell>" {token}; '
        f'while read -r tag line; do [ "$tag" = {token} ] && eval "$line"; done\'\n'
    ).encode()


def launcher(token: str, bundle_bytes: int, python: str | None, simulated: bool) -> bytes:
    """Finds the best interpreter, or the one named, and has it wait for the bundle."""
    score = _SCORE_FOR_SIMULATION if simulated else _SCORE_FOR_CARDS
    variables = {
        "token": token,
        "size": str(bundle_bytes),
        "wanted": python or "",
        "grader": _GRADE.format(oldest=OLDEST_PYTHON, score=score),
        "loader": _LOAD,
    }
    settings = " ".join(f"{name}={shlex.quote(value)};" for name, value in variables.items())
    script = " ".join((_FUNCTIONS + (_NAMED if python else _SEARCH) + _RUN).split())
    return f"\n{token} {settings} {script}\n".encode()
