"""Turns the optimised AMD LLVM IR of a code object into IR for this machine.

Each AMD intrinsic becomes a call of its model. Arguments are read at the offsets that the code object itself records.
"""

import collections
import re
import struct

import msgpack

_INTRINSIC = re.compile(r"^declare (.*?) @llvm\.amdgcn\.([\w.]+)\((.*)\).*$", re.MULTILINE)
_TYPE = re.compile(r"<\d+ x \w+>|\b(?:void|ptr|i\d+|half|bfloat|float|double)\b")
_OVERLOADS = re.compile(r"(\.(v\d+)?(i\d+|f\d+|bf16|p\d+))+$")
_RANGE = re.compile(r"range\([^)]*\)")
_STRING = re.compile(r'(\] c"[^"]*")')
_SHARED = re.compile(r"^(@\S+) = .*addrspace\(3\) global (.*) (?:undef|poison).*$", re.MULTILINE)
_REWRITES = [
    (r"^(target |attributes #|@llvm\.compiler\.used|!llvm\.).*$", ""),
    (r',? addrspace\(\d+\)| syncscope\("[^"]*"\)| #\d+(?=$|[ ,])| (protected|hidden|amdgpu_kernel|inreg)(?= )', ""),
    (r"\baddrspacecast\b", "bitcast"),
    (r"^ +(%\S+ = )?(cmpxchg|atomicrmw|load atomic) .*$", "\\g<0>\n  call void @standin_yield()"),
    (r"@llvm\.trap\b", "@standin_trap"),
    (r"@llvm\.amdgcn\.", "@host."),
]


def size_of(header):
    """Of an ELF file, which ends with its section headers."""
    start, width, count = struct.unpack_from("<Q10xHH", header, 0x28)
    return start + width * count


def metadata(image):
    """The note in which a code object describes its kernels."""
    at = image.index(b"\x20\0\0\0AMDGPU\0\0")
    (size,) = struct.unpack_from("<I", image, at - 4)
    return msgpack.unpackb(image[at + 12 : at + 12 + size])


def _types(text):
    return _TYPE.findall(_RANGE.sub("", text))


def _bytes(kind):
    count, element = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", kind).groups()
    bits = {"void": 0, "ptr": 64, "half": 16, "bfloat": 16, "float": 32, "double": 64}.get(element)
    return int(count or 1) * (int(element[1:]) if bits is None else bits) // 8


def _family(name):
    return name[:4] if name.startswith(("mfma", "wmma")) else _OVERLOADS.sub("", name).replace(".", "_")


def _wrapper(declaration, arch):
    (result,), name, parameters = _types(declaration[1]), declaration[2], _types(declaration[3])
    label = f"{arch} {name}"
    lines = [
        f'@name.{name} = private constant [{len(label) + 1} x i8] c"{label}\\00"',
        f"define internal {result} @host.{name}({', '.join(f'{t} %a{i}' for i, t in enumerate(parameters))}) {{",
        "%call = alloca [1024 x i8], align 64",
        *(f"%slot{i} = getelementptr i8, ptr %call, i32 {128 * i}" for i in (*range(len(parameters)), 7)),
    ]
    for i, kind in enumerate(parameters):
        widened = [f"%byte{i} = zext i1 %a{i} to i8", f"store i8 %byte{i}, ptr %slot{i}"]
        lines += widened if kind == "i1" else [f"store {kind} %a{i}, ptr %slot{i}"]
    lines += [
        "%site = call ptr @llvm.returnaddress(i32 0)",
        f"call void @model_{_family(name)}(ptr %call, ptr %site, ptr @name.{name}, i32 {_bytes(result)})",
        *(["ret void"] if result == "void" else [f"%result = load {result}, ptr %slot7", f"ret {result} %result"]),
    ]
    return "\n".join([*lines, "}"])


def _entry(kernel, text):
    """A function of the packed arguments, and the `Kernel` that describes it."""
    name = kernel[".name"]
    types = _types(re.search(rf"^define .*@{name}\((.*)\)", text, re.MULTILINE)[1])
    given = [argument for argument in kernel.get(".args", []) if not argument[".value_kind"].startswith("hidden")]
    lines = [f"define internal void @run_{name}(ptr %packed) {{"]
    for i, (kind, argument) in enumerate(zip(types, given, strict=True)):
        lines += [
            f"%at{i} = getelementptr i8, ptr %packed, i32 {argument['.offset']}",
            f"%a{i} = load {kind}, ptr %at{i}",
        ]
    lines += [f"call void @{name}({', '.join(f'{kind} %a{i}' for i, kind in enumerate(types))})", "ret void", "}"]
    size = max((argument[".offset"] + argument[".size"] for argument in given), default=0)
    keys = (".max_flat_workgroup_size", ".wavefront_size", ".group_segment_fixed_size")
    figures = ", ".join(f"i32 {figure}" for figure in (*(kernel[key] for key in keys), size))
    return "\n".join([*lines, f"@described_{name} = global {{ptr, i32, i32, i32, i32}} {{ptr @run_{name}, {figures}}}"])


def _with_one_lds(text):
    """LLVM may cut a kernel's array into variables named after it. They are packed again, largest first."""
    sizes = {name: _bytes(kind.replace("[", "<").replace("]", ">")) for name, kind in _SHARED.findall(text)}
    text, used = _SHARED.sub("", text), collections.Counter()
    for name in sorted(sizes, key=sizes.get, reverse=True):
        array = name.partition(".")[0]
        place = f"getelementptr (i8, ptr @standin_lds, i64 {used[array]})"
        text = re.sub(re.escape(name) + r"(?![\w.])", place, text)
        used[array] += sizes[name]
    return text


def retarget(text, kernels, arch):
    text = _with_one_lds(text)
    families = {_family(name) for _, name, _ in _INTRINSIC.findall(text)}
    text = _INTRINSIC.sub(lambda declaration: _wrapper(declaration, arch), text)
    parts = _STRING.split(text)
    for pattern, replacement in _REWRITES:
        parts[::2] = [re.sub(pattern, replacement, part, flags=re.MULTILINE) for part in parts[::2]]
    text = "".join(parts)
    declarations = [
        "@standin_lds = external global [0 x i8], align 1024",
        "declare void @standin_yield()",
        *(f"declare void @model_{family}(ptr, ptr, ptr, i32)" for family in sorted(families)),
    ]
    return "\n".join([text, *declarations, *(_entry(kernel, text) for kernel in kernels)])
