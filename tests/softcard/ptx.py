"""Rewrites each inline PTX statement as C++, instruction by instruction, so that its own text is what runs.

It refuses what NVIDIA's compiler accepts but may get wrong: a carry that comes from another statement, an
output with no `&` that is written before an input is read, and a clock or an SM's id without `volatile`.
"""

import re

_REGISTERS = {"r": "unsigned", "l": "softcard::Word", "f": "float"}
_SPECIAL = {
    "%%smid": "blockIdx.x % 4",
    "%%globaltimer": "clock64()",
    "%%globaltimer_lo": "unsigned(clock64())",
    "%%clock": "unsigned(clock64())",
}
_WIDE = "softcard::Word({0}) * {1}"
# What an instruction gives, from its sources. With `.cc`, bit 32 of that is the carry out.
_RESULTS = {
    "mov.u32": "{0}",
    "mov.u64": "{0}",
    "add.u32": "softcard::Word({0}) + {1}",
    "mul.wide.u32": _WIDE,
    "mad.lo.u32": f"({_WIDE} & 0xffffffff) + {{2}}",
    "mad.hi.u32": f"({_WIDE} >> 32) + {{2}}",
}
_MMA = {
    f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32": name
    for depth, kind, name in ((16, "bf16", "bf16"), (16, "f16", "fp16"), (8, "tf32", "tf32"))
}
_STRING = r'"(?:\\.|[^"\\])*"'


def translate(text):
    """`text` is preprocessed. A statement that is refused becomes a compile error in its place."""
    for start in reversed(list(re.finditer(r'\basm\s*(volatile)?\s*\((?=[^;]*?"[^"]*;)', text))):
        sections, end = _split(text, start.end(), ":")
        if len(sections) == 1 and ";" not in sections[0]:
            continue  # It names a symbol.
        try:
            code = _statement(bool(start[1]), *(re.sub(r"(?m)^# .*", "", each) for each in sections))
        except ValueError as error:
            code = f'static_assert(false, "inline PTX: {error}")'
        lines = re.findall(r"\n(?:# .*\n)?", text[start.start() : end])
        text = text[: start.start()] + code + "".join(lines) + text[end:]
    return text


def _split(text, start, separator):
    """The parts up to the bracket that closes, and where that ends."""
    parts, depth = [], 0
    for token in re.compile(_STRING + r"|[][(){}:,]").finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0 or (not depth and token[0] == separator):
            parts.append(text[start : token.start()])
            start = token.end()
        if depth < 0:
            break
    return parts, start


def _items(text):
    return [item.strip() for item in _split(text + ")", 0, ",")[0] if item.strip()]


def _statement(volatile, template, outputs="", inputs="", _clobbers=""):
    operands = [
        re.fullmatch(r'"(\W*)(\w)"(.*)', item, re.S).groups() for item in _items(f"{outputs},{inputs}")
    ]
    code, stores = [], []
    for at, (mode, kind, value) in enumerate(operands):
        if kind not in _REGISTERS:
            raise ValueError(f"the software card lacks the constraint {kind}")
        first = "softcard::poison_word" if "=" in mode else value
        code.append(f"{'' if mode else 'const '}{_REGISTERS[kind]} ptx_{at} = {_REGISTERS[kind]}({first});")
        stores += [f"{value} = ptx_{at};"] * bool(mode)
    carry, clobbered = False, False
    text = "".join(each[1:-1] for each in re.findall(_STRING, template))
    for line in filter(str.strip, re.sub(r"\\[nt]", " ", text).split(";")):
        name, _, rest = line.strip().partition(" ")
        target, *sources = _items(rest) or [""]
        if not volatile and set(sources) & set(_SPECIAL):
            raise ValueError(f"{name} reads a special register, so it must be volatile")
        if clobbered and any(not operands[at][0] for at in _numbers(" ".join(sources))):
            raise ValueError(f"{name} reads an input after an output with no & was written")
        clobbered |= any("&" not in operands[at][0] for at in _numbers(target))
        target, *sources = (_SPECIAL.get(x) or re.sub(r"%(\d+)", r"ptx_\1", x) for x in (target, *sources))
        code.append(_instruction(name, target, sources, carry))
        carry |= ".cc." in name
    return f"do {{ unsigned ptx_carry; {' '.join(code + stores)} }} while (0)".replace("\n", " ")


def _numbers(text):
    return map(int, re.findall(r"%(\d+)", text))


def _instruction(name, target, sources, carry):
    if name == "prefetch.global.L2":
        return ""
    if name in _MMA:
        results = target.replace("ptx_", "&ptx_")
        return f'softcard::mma("{_MMA[name]}", {results}, {", ".join(sources)});'
    plain, carried = re.subn(r"^(add|mad)c\.", r"\1.", name.replace(".cc.", "."))
    if plain not in _RESULTS:
        raise ValueError(f"the software card lacks {name}: add it to ptx.py")
    if carried and not carry:
        raise ValueError(f"{name} takes a carry that this statement did not set")
    result = _RESULTS[plain].format(*sources) + " + ptx_carry" * carried
    if ".cc." in name:
        return f"{{ const softcard::Word sum = {result}; {target} = sum, ptx_carry = sum >> 32; }}"
    return f"{target} = {result};"
