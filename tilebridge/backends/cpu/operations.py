"""The IR's operations as LLVM instructions, with the meaning that `core.ir.ops` gives them. None can trap."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.backends.cpu.functions import Definition, definition
from tilebridge.backends.cpu.llvm import Value, Writer, literal, shaped, type_name
from tilebridge.core.errors import InternalError
from tilebridge.core.ir import INDEX, TRUE, Apply, Const, DType, Expr, Op, Sum, static, walk
from tilebridge.core.ir.dtypes import Kind, boolean, float16, float32, uint8

# `contract` lets a multiply fuse into the add that uses it.
_FLOAT = {Op.ADD: "fadd contract", Op.SUB: "fsub contract", Op.MUL: "fmul contract", Op.DIV: "fdiv"}
_FLOAT_TESTS = {Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq", Op.NE: "fcmp une"}
_INTRINSICS = {Op.MIN: "minimumnum", Op.MAX: "maximumnum", Op.ROUND: "roundeven"} | {
    op: op.value for op in (Op.ABS, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.COPYSIGN, Op.FMA)
}
_INTEGER = {op: op.value for op in (Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR)}
_DIVISIONS = (Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD)


def operate(out: Writer, node: Expr, args: Sequence[Value]) -> Value:
    """Any node but a variable or a load, given the values of its operands."""
    if isinstance(node, Const):
        return literal(node.value, node.dtype)
    if isinstance(node, Sum):
        total = literal(node.constant, INDEX)
        for arg, factor in sorted(zip(args, node.factors, strict=True), key=lambda term: term[0].lanes):
            term = arg if factor == 1 else out.binary("mul", arg, factor)
            total = term if total.text == "0" else out.binary("add", total, term)
        return total
    if not isinstance(node, Apply):
        raise InternalError(f"{node!r} has no value on cpu")
    if node.op is Op.SELECT:
        return out.select(*args)
    if node.op is Op.BITCAST:
        return _reinterpreted(out, args[0], node.dtype)
    args = out.alike(*args)
    if (known := definition(node.op, args[0].dtype, node.dtype, len(args))) is not None:
        return _defined(out, node.op, known, args)
    if node.op is Op.CAST:
        return converted(out, args[0], node.dtype)
    return _float(out, node.op, args) if args[0].dtype.is_float else _integer(out, node, args)


def _defined(out: Writer, op: Op, known: Definition, args: Sequence[Value]) -> Value:
    values: dict[Expr, Value] = dict(zip(known.operands, args, strict=True))
    for node in walk.nodes([known.value, known.valid], lambda node: node not in values):
        values[node] = operate(out, node, [values[arg] for arg in node.args])
    result = values[known.value]
    if known.valid is TRUE:
        return result
    cell, rare, done = out.stack(result.type, 64), out.name("rare"), out.name("done")
    out.do(f"store {result}, ptr {cell}")
    out.branch(out.any(out.negated(values[known.valid])), rare, done)
    out.start(rare)
    out.do(f"store {out.select(values[known.valid], result, _library(out, op, args))}, ptr {cell}")
    out.jump(done)
    out.start(done)
    return out.value(f"load {result.type}, ptr {cell}", result.dtype, result.lanes)


def _library(out: Writer, op: Op, args: Sequence[Value]) -> Value:
    """Calls the C library for each lane."""
    dtype, lanes = args[0].dtype, args[0].lanes
    name, scalar = op.value + "f" * (dtype is float32), type_name(dtype)
    out.declarations.add(f"declare {scalar} @{name}({', '.join([scalar] * len(args))}) nounwind memory(none)")
    if not lanes:
        return out.call(name, dtype, 0, args)
    result = Value("poison", dtype, lanes)
    for lane in range(lanes):
        answer = out.call(name, dtype, 0, [out.value(f"extractelement {arg}, i32 {lane}", dtype) for arg in args])
        result = out.value(f"insertelement {result}, {answer}, i32 {lane}", dtype, lanes)
    return result


def _reinterpreted(out: Writer, value: Value, dtype: DType) -> Value:
    if dtype is boolean:
        return out.compare("icmp ne", value._replace(dtype=uint8), 0)
    return out.convert("zext" if value.dtype is boolean else "bitcast", value, dtype)


def converted(out: Writer, value: Value, dtype: DType) -> Value:
    """A cast, where neither dtype is a narrow float, or between float16 and float32."""
    source, lanes = value.dtype, value.lanes
    half, is_signed = shaped("half", lanes), source.kind is Kind.SIGNED
    if source is float16:
        return out.value(
            f"fpext {half} {out.let(f'bitcast {value} to {half}')} to {type_name(dtype, lanes)}", dtype, lanes
        )
    if dtype is float16:
        # Without the fence LLVM would compute in float16, and might fuse two roundings into one.
        rounded = out.let(f"fptrunc {out.call('llvm.arithmetic.fence', source, lanes, [value])} to {half}")
        return out.value(f"bitcast {half} {rounded} to {type_name(dtype, lanes)}", dtype, lanes)
    if dtype is boolean:
        return out.compare("fcmp une" if source.is_float else "icmp ne", value, 0)
    if source.is_float and dtype.is_float:
        return out.convert("fpext" if source.bits < dtype.bits else "fptrunc", value, dtype)
    if source.is_float:
        return out.call("llvm.fptosi.sat" if dtype.kind is Kind.SIGNED else "llvm.fptoui.sat", dtype, lanes, [value])
    if dtype.is_float:
        return out.convert("sitofp" if is_signed else "uitofp", value, dtype)
    return out.convert("trunc" if source.bits > dtype.bits else "sext" if is_signed else "zext", value, dtype)


def _float(out: Writer, op: Op, args: Sequence[Value]) -> Value:
    a, b = args[0], args[-1]
    if op in _FLOAT:
        return out.binary(_FLOAT[op], a, b)
    if op in _FLOAT_TESTS or op is Op.ISNAN:
        return out.compare(_FLOAT_TESTS.get(op, "fcmp uno"), a, b)
    if op is Op.NEG:
        return out.value(f"fneg {a}", a.dtype, a.lanes)
    if op in _INTRINSICS:
        return out.call(f"llvm.{_INTRINSICS[op]}", a.dtype, a.lanes, args)
    return _library(out, op, args)


def _integer(out: Writer, node: Apply, args: Sequence[Value]) -> Value:
    op, a, b = node.op, args[0], args[-1]
    dtype, lanes, sign = a.dtype, a.lanes, "s" if a.dtype.kind is Kind.SIGNED else "u"
    if op in _INTEGER:
        return out.binary("or" if op is Op.ADD and dtype is boolean else _INTEGER[op], a, b)
    if op in _DIVISIONS:
        return _divided(out, node, a, b)
    match op:
        case Op.LT | Op.LE | Op.EQ | Op.NE:
            return out.compare(f"icmp {sign if op in (Op.LT, Op.LE) else ''}{op.value}", a, b)
        case Op.MIN | Op.MAX:
            return out.call(f"llvm.{sign}{op.name.lower()}", dtype, lanes, args)
        case Op.NOT:
            return out.binary("xor", a, -1)
        case Op.NEG:
            return out.binary("sub", literal(0, dtype, lanes), a)
        case Op.ABS:
            return out.call("llvm.abs", dtype, lanes, [a, "i1 false"]) if sign == "s" else a
        case Op.POPCOUNT:
            return out.call("llvm.ctpop", dtype, lanes, args)
        case Op.CLZ:
            return out.call("llvm.ctlz", dtype, lanes, [a, "i1 false"])
        case Op.SHR if sign == "s":
            return out.binary(
                "ashr", a, out.call("llvm.umin", dtype, lanes, [b, literal(dtype.bits - 1, dtype, lanes)])
            )
        case Op.SHL | Op.SHR:
            shifted = out.binary("shl" if op is Op.SHL else "lshr", a, b)
            return out.select(out.compare("icmp ult", b, dtype.bits), shifted, literal(0, dtype, lanes))
    raise InternalError(f"{op.name} has no meaning for {dtype}")


def _divided(out: Writer, node: Apply, a: Value, b: Value) -> Value:
    quotient, divisor = node.op in (Op.FLOORDIV, Op.TRUNCDIV), static(node.args[1]) or 0
    is_signed = min(node.args[0].low, node.args[1].low) < 0
    floors = is_signed and node.op in (Op.FLOORDIV, Op.FLOORMOD)
    if floors and divisor > 0 and divisor.bit_count() == 1:
        return out.binary("ashr", a, divisor.bit_length() - 1) if quotient else out.binary("and", a, divisor - 1)
    if divisor <= 0:
        # Zero traps, and so does -1 under the least integer. Both become 1, the second with the dividend negated.
        b = out.value(f"freeze {b}", b.dtype, b.lanes)
        is_odd = out.compare("icmp eq", b, 0)
        if is_signed:
            flips = out.compare("icmp eq", b, -1)
            a = out.select(flips, out.binary("sub", literal(0, a.dtype, a.lanes), a), a)
            is_odd = out.binary("or", is_odd, flips)
        b = out.select(is_odd, literal(1, b.dtype), b)
    sign = "s" if is_signed else "u"
    result = out.binary(sign + ("div" if quotient else "rem"), a, b)
    if not floors:
        return result
    rest = out.binary("srem", a, b)
    is_low = out.binary("and", out.compare("icmp ne", rest, 0), out.compare("icmp slt", out.binary("xor", rest, b), 0))
    return out.select(is_low, out.binary("sub", result, 1) if quotient else out.binary("add", result, b), result)
