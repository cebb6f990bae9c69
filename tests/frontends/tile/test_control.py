"""Python's control flow and assignments keep their meaning on the device."""

import runpy

import numpy as np
from numpy.testing import assert_array_equal

import tilebridge.language as T

Vector = T.Tensor((32,), "int32")
IDS = np.arange(32, dtype=np.int32)


def on_each_thread(body):
    """A kernel in which thread `t` calls the macro `body(Data, t)`."""

    @T.prim_func
    def kernel(Data: Vector):
        with T.Kernel(1, threads=32):
            body(Data, T.get_thread_binding())

    return kernel


def result_of(launch, body):
    data = IDS.copy()
    launch(on_each_thread(body), data)
    return data


def as_python(body):
    """What the macro's source does when plain Python runs it."""
    data = IDS.tolist()
    for t in range(32):
        body.__wrapped__(data, t)
    return data


def test_branches_and_boolean_operators(launch):
    @T.macro
    def body(Data, t):
        if t < 4 or t == 9:
            Data[t] = -1
        elif 10 <= t < 20 and not Data[t] % 3:
            Data[t] = max(t, 15) if t % 2 else min(t, 13)
        elif t > 29:
            pass
        else:
            Data[t] *= 2

    assert_array_equal(result_of(launch, body), as_python(body))


def test_ranges_with_starts_steps_and_jumps(launch):
    @T.macro
    def body(Data, t):
        for k in range(t, 3, -2):
            if k % 5 == 0:
                continue
            if k == 22:
                break
            Data[t] += k
        for k in range(2, Data[t] % 7, t % 3 + 1):
            Data[t] += 1000 * k
        for _ in range(0):
            Data[t] = 0

    assert_array_equal(result_of(launch, body), as_python(body))


def test_while_loops(launch):
    @T.macro
    def body(Data, t):
        while Data[t] % 4 != 3 and Data[t] < 20:
            Data[t] += 1
        while True:
            Data[t] += 5
            if Data[t] % 2:
                continue
            if Data[t] > 25:
                break

    assert_array_equal(result_of(launch, body), as_python(body))


def test_python_values_unroll(launch):
    @T.macro
    def body(Data, t):
        total, distance = t, 8
        while distance > 1:
            total += distance * t
            distance //= 2
        for weight, is_last in [(3, False), (5, True), (7, False)]:
            total = total * weight
            if is_last:
                break
        Data[t] = total + sum(t * k for k in range(3))

    assert_array_equal(result_of(launch, body), as_python(body))


def test_a_load_has_the_value_from_when_python_evaluated_it(launch):
    @T.macro
    def bump(Data, t):
        Data[t] += 100
        return 1

    @T.macro
    def body(Data, t):
        kept, named = [Data[t]], Data[t]
        Data[t] = Data[t] + bump(Data, t) + Data[t]
        for _ in range(2):
            Data[t] += kept[0] + named

    assert_array_equal(result_of(launch, body), 2 * IDS + 101 + 4 * IDS)


def test_each_arm_sees_the_binding_from_before_the_branch(launch):
    @T.macro
    def body(Data, t):
        scale = 2
        if t < 16:
            scale = 3
            Data[t] = t * scale
        else:
            Data[t] = t * scale + sum(scale + 1 for scale in (3, 4))

    assert_array_equal(result_of(launch, body), as_python(body))


def test_variables(launch):
    @T.macro
    def body(Data, t):
        a, b = T.alloc_var("int32", 0), T.alloc_var(T.int32, "local.var", init=1)
        for _ in range(t):
            a, b = b, a + b
        before = a
        a = -1
        counters = [T.alloc_var("int32", init=n) for n in (10, 20)]
        if t % 2:
            counters[1] += 1
        Data[t] = before + a + counters[1] - counters[0]

    fibonacci = [0, 1]
    while len(fibonacci) < 32:
        fibonacci.append(sum(fibonacci[-2:]))
    assert_array_equal(result_of(launch, body), np.array(fibonacci) + 9 + IDS % 2)


def test_macros_take_scalars_by_value_unless_they_are_references(launch):
    @T.macro
    def double(copy, place: T.Ref, extra=0):
        place = place * 2
        copy = copy + extra
        return copy, place

    @T.macro
    def body(Data, t):
        x = T.alloc_var("int32", t)
        old, new = double(x, x, extra=1000)
        double(0, Data[t])
        Data[t] += old + new + x

    assert_array_equal(result_of(launch, body), 7 * IDS + 1000)


def test_only_the_chosen_operand_has_its_effect(launch):
    @T.prim_func
    def kernel(Data: Vector, Count: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            if t < 5 and T.atomic_add(Count[0], 1, return_prev=True) >= 0:
                Data[t] = 1
            Data[t] += 10 if t >= 7 else T.min(T.atomic_add(Count[1], 1, return_prev=True), 0)
            while t == 0 and T.atomic_add(Count[2], 1, return_prev=True) < 3:
                Data[t] += 100

    data, count = np.zeros(32, np.int32), np.zeros(3, np.int32)
    launch(kernel, data, count)
    assert count.tolist() == [5, 7, 4]
    assert_array_equal(data, (IDS < 5) + 10 * (IDS >= 7) + 300 * (IDS == 0))


def test_return_ends_a_thread(launch):
    @T.prim_func
    def kernel(Data: Vector):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            if t >= 20:
                return
            for k in T.serial(100):
                if k == t:
                    T.loop_break()
                Data[t] += 1

    data = np.zeros(32, np.int32)
    launch(kernel, data)
    assert_array_equal(data, np.where(IDS < 20, IDS, 0))


def test_kinds_of_loop(launch):
    @T.prim_func
    def kernel(Out: T.Tensor((4, 6, 8), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for i in T.Parallel(6):
                for j in T.Parallel(8):
                    Out[0, i, j] = i * 8 + j
            for i, j in T.Parallel(6, 8):
                if j > i:
                    continue
                Out[1, i, j] = 1
            for i in T.Parallel(6):
                Out[2, i, 7] = -1
                for j in T.Parallel(i):
                    Out[2, i, j] = 2
            if t == 0:
                for i, j in T.grid(3, 2):
                    for k in T.unroll(0, 4, 2):
                        for v in T.vectorized(2):
                            Out[3, 2 * i, j * 4 + k + v] = 3

    out = np.zeros((4, 6, 8), np.int32)
    launch(kernel, out)
    assert_array_equal(out[0], np.arange(48).reshape(6, 8))
    assert_array_equal(out[1], np.tri(6, 8))
    assert_array_equal(out[2], 2 * np.tri(6, 8, -1) - (np.arange(8) == 7))
    assert_array_equal(out[3].T, np.tile([3, 0], (8, 3)))


def test_a_long_chain_of_python_branches(launch, tmp_path):
    arms = "".join(f"    elif mode == {n}:\n        Data[t] = {n}\n" for n in range(1, 60))
    head = "import tilebridge.language as T\n@T.macro\ndef body(Data, t, mode=57):\n    if not mode:\n        pass\n"
    (tmp_path / "chain.py").write_text(head + arms)
    assert set(result_of(launch, runpy.run_path(str(tmp_path / "chain.py"))["body"])) == {57}
