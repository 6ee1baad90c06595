"""Random kernels, and a check of their variants against the kernel as written.

The kernels have no race and no undefined behaviour. Their floats are small whole numbers, so each
variant must give the very same bits, in whatever order it adds.

    python tests/helpers/random_kernels.py FIRST_SEED KERNELS CONFIGS [DEVICE]
"""

import random
import sys
from contextlib import contextmanager
from string import Template

import numpy as np
import pyopencl as cl

import tuner
from tuner.measure.health import choose
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import Program
from tuner.space.problem import Problem

# The length of the buffers that are read at any place, and the elements that each work-item owns.
TABLE, OWN = 4096, 20
HELPERS = """
int wrap(int i, int n) { return (i % n + n) % n; }
int fold(int i, int n) { if (i < 0) return -i % n; if (i >= n) i = n - 1; return i; }
int steps(int v)
{
    int count = 0;
    while (v > 1) { v /= 3; if (v == 4) return 9; count++; }
    return count;
}
int look(__global const int *table, int i) { int at = i & 63; return table[at] + table[at + 1]; }
void bump(int *value, int by) { *value = (*value + by) & 1023; }
typedef struct { int low; float high; } Pair;
Pair pair(int v, int n)
{
    Pair made = {v % 100, 1.0f};
    for (int k = 0; k < n; k++) { if (made.low == k) return made; made.high += k; }
    made.low++;
    return made;
}
"""
# Each declares the integer $t, from the values $a and $b.
SPECIAL = [
    "int ${t}s[4] = {$a, 1, $b}; ${t}s[($b) & 3] = 6; int $t = ${t}s[0] + ${t}s[shift & 3];",
    "int $t = $a; bump(&$t, $b);",
    "Pair ${t}p = {$a, 2.0f}; ${t}p.high += $b; int $t = ${t}p.low + (int)${t}p.high;",
    "float4 ${t}v = (float4)($a, 1, $b, 2);"
    "for (int k = 0; k < shift; k++) ${t}v.xyz = ${t}v.zxy + 1;"
    "int $t = (int)dot(${t}v, (float4)(1, -1, 0, 1));",
    "int $t = 0; switch (($a) & 3) { case 0: $t = $b; case 1: $t++; break; default: $t = 4; }",
    "int $t = $a; atomic_add(&counts[$t & 3], $t);",
    "Pair ${t}p = pair($a, shift); int $t = ${t}p.low + (int)pair($b, 3).high;",
    "int ${t}s[3], ${t}k = 0; ${t}s[${t}k++] = $a; ${t}s[${t}k++] = $b; int $t = ${t}s[--${t}k];",
    "int $t = 1; atomic_inc(counts);",
    "__global const int *${t}p = ints + x; ${t}p += 2; int $t = *${t}p + ${t}p[3];",
    "int $t = $a; do { $t /= 4; } while ($t > 3);",
]


class Writer:
    """Each integer expression lies within ±2**20, and each variable within ±1024."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rank = rng.choice([1, 1, 2, 2, 3])
        self.has_groups = rng.random() < 0.2
        self.is_a_sum = rng.random() < 0.3
        self.places = [*"xyz"[: self.rank]]
        self.readable, self.writable, self.counters, self.count = ["n", "shift"], [], [], 0
        self.loops = self.depth = 0
        self.group = tuple(
            rng.choice([(4, 8, 16), (1, 2, 4), (1, 2)][at]) for at in range(self.rank)
        )
        most = [(70,), (40, 9), (20, 5, 4)][self.rank - 1]
        self.grid = tuple(rng.choice([rng.randint(1, n), n // 4 * 4, 32]) for n in most)
        self.grid = tuple(min(n, limit) for n, limit in zip(self.grid, most, strict=True))
        if not self.has_groups and rng.random() < 0.2:
            self.group = None

    def pick(self, *choices):
        chosen = self.rng.choice(choices)
        return chosen() if callable(chosen) else chosen

    def name(self, start):
        self.count += 1
        return f"{start}{self.count}"

    @contextmanager
    def scope(self, loop=False):
        kept = [*self.readable], [*self.writable], [*self.counters]
        self.depth, self.loops = self.depth + 1, self.loops + loop
        yield
        self.depth, self.loops = self.depth - 1, self.loops - loop
        self.readable, self.writable, self.counters = kept

    def index(self):
        place, other = self.pick(*self.places), self.pick(*self.places)
        counter = self.pick(*self.counters) if self.counters else "3"
        return self.pick(
            f"{place} + {counter}",
            f"{counter} * 80 + {place}",
            f"{place} * 30 + {counter}",
            f"{other} * 40 + {place} + 1",
            f"{counter} + n",
            f"2 * {place} + {counter}",
            f"100 - {place}",
            f"clamp((int){place} + (int){counter} - 3, 0, n - 1)",
            f"wrap({place} - 2, n) + 8 * {counter}",
            f"fold({place} - 1, n)",
            f"{place} / 8",
            lambda: f"({self.value(1)}) & 255",
        )

    def value(self, depth=2):
        if depth == 0:
            names = self.readable + self.places + self.counters
            return self.pick(str(self.rng.randint(0, 9)), *[f"(int){self.pick(*names)}"] * 3)

        def part():
            return self.value(depth - 1)

        place = self.pick(*self.places)
        return self.pick(
            part,
            lambda: f"ints[{self.index()}]",
            lambda: f"(int)floats[{self.index()}]",
            lambda: f"bytes[{self.index()}]",
            lambda: f"({part()} {self.pick('+', '-', '^', '&', '|')} {part()})",
            lambda: f"(({part()} & 15) * ({part()} % 9))",
            lambda: f"({self.test(depth - 1)} ? {part()} : {part()})",
            lambda: f"({self.test(depth - 1)})",
            lambda: f"{self.pick('min', 'max')}((int){part()}, (int){part()})",
            lambda: f"({part()} >> {self.rng.randint(0, 3)})",
            lambda: f"steps({part()})",
            lambda: f"look(ints, {part()})",
            lambda: "({0} != 0 ? 100 / {0} : 7)".format(self.value(0)),
            f"({place} > 0 ? ints[(uint){place} - 1u] : 5)",
            f"(int)((long)((uint){place} - 2u) >> 28)",
            f"(int)get_global_size({self.rng.randrange(self.rank)})",
            lambda: f"(uchar)({part()})",
            lambda: f"(int)fmax((float)({part()}), 2.0f)",
        )

    def test(self, depth=1):
        place = self.pick(*self.places)
        return self.pick(
            lambda: f"{self.value(depth)} {self.pick('<', '>=', '==', '!=')} {self.value(depth)}",
            lambda: f"({self.value(depth)} & 1)",
            f"{place} {self.pick('>', '<', '==')} {self.pick('0', 'n - 1', '5')}",
            "shift > 2",
            f"({place} > 1 && ints[{place} - 2] > 0)",
            lambda: f"({self.test(0)} {self.pick('&&', '||')} !({self.test(0)}))",
        )

    def block(self, most=3, loop=False):
        with self.scope(loop):
            return (
                "{\n" + "".join(self.statement() for _ in range(self.rng.randint(1, most))) + "}\n"
            )

    def statement(self):
        choices = [self.declaration, self.declaration, self.store, self.special]
        if self.writable:
            choices += [self.assignment] * 3
        if self.depth < 3:
            choices += [self.branch, self.branch, self.jump]
            if self.loops < 2:
                choices += [self.loop, self.total, self.total]
        return self.pick(*choices)

    def declaration(self):
        name = self.name("v")
        kind = self.pick("int", "int", "int", "float", "uchar", "bool", "long", "short")
        value = self.pick(f"({self.value()}) % 1024", f"{self.pick(*self.places)} + 2")
        self.readable.append(name)
        if self.rng.random() < 0.7:
            self.writable.append(name)
        return self.pick(f"{kind} {name} = {value};\n", f"{kind} {name};\n{name} = {value};\n")

    def assignment(self):
        name = self.pick(*self.writable)
        return self.pick(
            f"{name} = ({self.value()}) % 1024;\n", f"{name} = ((int){name} + 1) % 512;\n"
        )

    def store(self):
        at = self.pick(str(self.rng.randrange(OWN)), *(f"{x} % {OWN}" for x in self.counters))
        element = self.pick(f"out[{at} * items + own]", f"rows[own * {OWN} + {at}]")
        return f"{element} {self.pick('=', '+=', '^=')} {self.value()};\n"

    def branch(self):
        text = f"if ({self.test()}) {self.block()}"
        return text + (f"else {self.block()}" if self.rng.random() < 0.4 else "")

    def jump(self):
        words = ["break", "continue"] if self.loops else []
        if not self.has_groups:
            words.append("return")
        return f"if ({self.test()}) {{ {self.store()} {self.pick(*words)}; }}\n" if words else ""

    def header(self, counter):
        end = self.pick(
            "n % 19", "shift", "17", "16", f"(int){self.pick(*self.places)} % 7", "ints[own] & 15"
        )
        start, kind = self.pick("0", "0", "1"), self.pick("int", "int", "uint", "")
        first = "" if kind else f"int {counter};\n"
        end = f"(uint)({end})" if kind == "uint" else f"({end})"
        test = f"{counter} {self.pick('<', '<', '<=')} {end}"
        return f"{first}for ({kind} {counter} = {start}; {test}; {counter}++)"

    def loop(self):
        counter = self.name("i")
        header = self.pick(
            lambda: self.header(counter),
            lambda: self.header(counter),
            f"for (int {counter} = {self.pick(*self.places)}; {counter} < 40; {counter} += 11)",
            f"int {counter} = 0;\nwhile ({counter}++ < ints[own] % 5)",
        )
        with self.scope():
            self.counters.append(counter)
            return f"{header} {self.block(loop=True)}"

    def total(self):
        name, counter = self.name("s"), self.name("i")
        kind, header = self.pick("int", "float"), self.header(counter)
        with self.scope(loop=True):
            self.counters.append(counter)
            term = self.pick(
                lambda: f"({self.value()}) % 32",
                lambda: f"ints[{self.index()}] * bytes[{self.index()}] % 32",
                lambda: f"(int)(floats[{self.index()}] * floats[{self.index()}]) % 32",
            )
            body = self.pick(
                f"{name} += {term};",
                f"{name} = {name} - ({term});",
                f"if ({self.test()}) {name} += {term};",
                f"{name} = max({name}, ({kind})({term}));",
                f"{{ {kind} term = {term}; if (term > {name}) {name} = term; }}",
                f"rows[own * {OWN} + 2] += {term};",
                f"{{ rows[own * {OWN} + {counter}] += {term}; {name} += 2; }}",
            )
        first = self.pick("0", "out[own] % 64", lambda: f"{self.value(1)} % 64")
        self.readable.append(name)
        return f"{kind} {name} = {first};\n{header} {body}\n"

    def special(self):
        name, a, b = self.name("t"), f"({self.value(1)}) % 512", f"({self.value(1)}) % 512"
        self.readable.append(name)
        return Template(self.pick(*SPECIAL)).substitute(t=name, a=a, b=b) + "\n"

    def exchange(self):
        name = self.name("g")
        text = (
            f"tile[slot] = {self.value()} % 1024;\nbarrier(CLK_LOCAL_MEM_FENCE);\n"
            f"int {name} = tile[(slot + {self.rng.randint(1, 9)}) % size] + tile[0];\n"
            f"{name} += get_group_id(0);\n"
            "barrier(CLK_LOCAL_MEM_FENCE);\n"
        )
        self.readable.append(name)
        return text

    def source(self):
        body, own = "", "0"
        for at, place in reversed([*enumerate(self.places)]):
            kind = self.pick("int", "int", "const uint", "size_t")
            body += f"{kind} {place} = get_global_id({at});\n"
            own = f"({own}) * get_global_size({at}) + {place}"
        if self.has_groups:
            body += (
                "__local int tile[256];\n"
                "int size = get_local_size(0) * get_local_size(1) * get_local_size(2);\n"
                "int slot = get_local_id(1) + get_local_size(1) * get_local_id(2);\n"
                "slot = get_local_id(0) + get_local_size(0) * slot;\n"
            )  # fmt: skip
        else:
            last = self.places[-1]
            body += self.pick(
                "", "if (x >= n) return;\n", f"if (x >= n || {last} >= shift + 2) return;\n"
            )
        body += f"const int own = {own};\n"
        for _ in range(self.rng.randint(1, 5)):
            body += (
                self.total()
                if self.is_a_sum
                else self.pick(self.statement, self.statement, self.total)
            )
            body += self.exchange() if self.has_groups and self.rng.random() < 0.5 else ""
        for at, name in enumerate(self.readable[2:][-OWN:]):
            body += f"out[{at} * items + own] ^= (int){name};\n"
        return (
            f"{HELPERS}\n__kernel void random(__global int *ints, __global const float *floats, "
            "__global const uchar *bytes, __global int *out, __global int *rows, "
            f"__global int *counts, int n, int shift, int items)\n{{\n{body}}}\n"
        )


def space_of(seed):
    writer, rng = Writer(seed), np.random.default_rng(seed)
    grid, group = writer.grid, writer.group
    steps = group or (1, 1, 1)
    items = int(np.prod([-(-n // step) * step for n, step in zip(grid, steps, strict=False)]))
    ints = rng.integers(-9, 60, TABLE, np.int32)
    tables = [ints, rng.integers(-5, 6, TABLE).astype("f4"), rng.integers(0, 256, TABLE, "u1")]
    outputs = [rng.integers(0, 99, n, np.int32) for n in (items * OWN, items * OWN, 4)]
    arrays = [*map(tuner.In, tables), *map(tuner.InOut, outputs)]
    n, shift = max(grid[0] - int(rng.integers(3)), 1), np.int32(rng.integers(0, 7))
    sizes = {"args": [*arrays, np.int32(n), shift, f"int32({items})"], "global_size": grid}
    if seed % 3 == 0:
        # With a named dimension, the grid is not known when the source is made.
        sizes = {
            **sizes,
            "dims": {"width": 9999},
            "global_size": [f"width - {9999 - grid[0]}", *grid[1:]],
        }
    return tuner.define(source=writer.source(), kernel="random", local_size=group, **sizes)


def outputs_of(problem, config, queue):
    """Runs the config with no verification of cltune's in between."""
    plan, flags = problem.plan(config), cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    arrays = {
        b.name: problem.space.examples.get(b.name, np.zeros(b.shape, b.dtype)) for b in plan.buffers
    }
    memory = {name: cl.Buffer(queue.context, flags, hostbuf=x) for name, x in arrays.items()}
    Program(queue, plan).run(queue, plan, memory)
    outputs = {b.name: np.empty(b.shape, b.dtype) for b in plan.buffers if b.is_output}
    for name, array in outputs.items():
        cl.enqueue_copy(queue, array, memory[name])
    return outputs


def random_configs(problem, seed, count):
    """Each has a few rewrites. Large groups and merges would only take longer."""
    rng, params, found = random.Random(seed), problem.space.params, []
    # These rule out many others, so chance alone would seldom give them.
    rare = [name for name in ("split_sum", "local_tile") if name in params]
    for _ in range(1000 * count):
        config, wanted = dict(problem.baseline), rare[len(found) :][:1]
        for name, values in params.items():
            is_local = name in ("local_x", "local_y", "local_z")
            small = [x for x in values[1:] if not is_local or x <= (16 if name == "local_x" else 4)]
            if is_local or name in wanted or rng.random() < 0.4:
                config[name] = rng.choice(small if name == "vector" or is_local else small[:3])
        if rng.random() < 0.15:
            config |= {name: 0 for name in ("local_x", "local_y", "local_z") if name in params}
        merged = np.prod([config.get(f"merge_{axis}", 1) for axis in "xyz"])
        if merged <= 8 and config not in found and problem.allows(config):
            found.append(config)
        if len(found) == count:
            break
    return found


def check(seed, count, device, queue):
    """Returns the configs that it has checked."""
    space = space_of(seed)
    problem = Problem(space, space.size(), device, "kernel")
    expected = outputs_of(problem, problem.baseline, queue)
    configs = random_configs(problem, seed, count)
    for config in configs:
        changed = {name: x for name, x in config.items() if x != problem.baseline[name]}
        try:
            for name, got in outputs_of(problem, config, queue).items():
                np.testing.assert_array_equal(got, expected[name], name)
        except Exception as error:
            error.add_note(f"Seed {seed} with {changed}")
            raise
    return configs


if __name__ == "__main__":
    first, kernels, count = map(int, sys.argv[1:4])
    device = choose(sys.argv[4] if sys.argv[4:] else None)
    queue = open_queue(device)
    checked = sum(len(check(seed, count, device, queue)) for seed in range(first, first + kernels))
    print(f"{checked} variants checked on {device.name}")
