"""`init` derives the shapes of textbook kernels from their subscripts, and picks sane lengths."""

import math
import tomllib

import pytest

import tuner
from tuner.frontends import catalog

I = "int i = get_global_id(0);"  # noqa: E741
XY = "int x = get_global_id(0), y = get_global_id(1);"
IN, OUT = "global const float *", "global float *"
# For each kernel: its arguments, its body, the shapes of its buffers, and its steps.
KERNELS = {
    "row_sums": (
        f"{IN}a, {OUT}sums, int n, int m",
        I + "if (i >= n) return; float s = 0; for (int j = 0; j < m; j++) s += a[i * m + j];"
        "sums[i] = s;",
        {"a": ["n", "m"], "sums": ["n"]},
        "n * m",
    ),
    "product": (
        f"{IN}a, {IN}b, {OUT}c, int m, int n, int k",
        XY + "if (y < m && x < n) { float s = 0; int p; for (p = 0; p < k; ++p)"
        "s += a[y * k + p] * b[p * n + x]; c[y * n + x] = s; }",
        {"a": ["m", "k"], "b": ["k", "n"], "c": ["m", "n"]},
        "m * n * k",
    ),
    "bodies": (
        "global const float4 *p, global float4 *force, int bodies",
        I + "if (i >= bodies) return; float4 f = 0; for (int j = 0; j < bodies; j++)"
        "{ float4 d = p[j] - p[i]; f += d * rsqrt(dot(d, d) + 1); } force[i] = f;",
        {"p": ["bodies", 4], "force": ["bodies", 4]},
        "bodies * bodies",
    ),
    "k_means": (
        f"{IN}points, {IN}centres, global int *label, int n, int k, int dim",
        I + "if (i >= n) return; global const float *own = points + i * dim; float least = 1e30f;"
        "int best = 0; for (int c = 0; c < k; c++) { float d = 0; for (int f = 0; f < dim; f++)"
        "{ float e = own[f] - centres[c * dim + f]; d += e * e; }"
        "if (d < least) { least = d; best = c; } } label[i] = best;",
        {"points": ["n", "dim"], "centres": ["k", "dim"], "label": ["n"]},
        "n * k * dim",
    ),
    "clamped_filter": (
        f"{IN}src, {IN}filter, {OUT}dst, int w, int h, int size",
        XY + "if (x >= w || y >= h) return; float s = 0; int idx = y * w + x;"
        "for (int v = 0; v < size; v++) for (int u = 0; u < size; u++) {"
        "int yy = clamp(y + v - size / 2, 0, h - 1), xx = min(max(x + u - size / 2, 0), w - 1);"
        "s += src[yy * w + xx] * filter[v * size + u]; } dst[idx] = s;",
        {"src": ["h", "w"], "filter": ["size", "size"], "dst": ["h", "w"]},
        "w * h * size * size",
    ),
    "centred_filter": (
        f"{IN}src, {IN}filter, {OUT}dst, int w, int h, int size",
        XY + "if (x >= w || y >= h) return; float s = 0; int r = size / 2;"
        "for (int v = -r; v <= r; v++) for (int u = -r; u <= r; u++)"
        "if (x + u >= 0 && x + u < w && y + v >= 0 && y + v < h)"
        "s += src[(y + v) * w + x + u] * filter[(v + r) * size + u + r]; dst[y * w + x] = s;",
        {"src": ["h", "w"], "filter": ["size", "size"], "dst": ["h", "w"]},
        "w * h * size * size",
    ),
    "radius": (
        f"{IN}src, {IN}taps, {OUT}dst, int n, int radius",
        I + "if (i >= n) return; float s = 0; for (int d = -radius; d <= radius; d++) {"
        "int at = i + d; if (at < 0) at = 0; if (at >= n) at = n - 1;"
        "s += src[at] * taps[d + radius]; } dst[i] = s;",
        {"src": ["n"], "taps": ["2 * radius + 1"], "dst": ["n"]},
        "n * 2 * radius",
    ),
    "padded": (
        f"{IN}src, {IN}taps, {OUT}dst, int n, int m",
        I + "if (i >= n) return; float s = 0; for (int j = 0; j < m; j++)"
        "s += src[i + j] * taps[m - 1 - j]; dst[i] = s;",
        {"src": ["n + m - 1"], "taps": ["m"], "dst": ["n"]},
        "n * m",
    ),
    "grey": (
        "global const uchar *rgb, global uchar *grey, int n",
        I + "if (i < n) grey[i] = (rgb[3 * i] + rgb[3 * i + 1] + rgb[3 * i + 2]) / 3;",
        {"rgb": ["n", 3], "grey": ["n"]},
        "n",
    ),
    "mirror": (
        f"{IN}a, {OUT}b, int w, int h",
        XY + "if (x < w && y < h) for (int c = 0; c < 3; c++)"
        "b[at(w - 1 - x, y, w) * 3 + c] = a[at(x, y, w) * 3 + c];",
        {"a": ["h", "w", 3], "b": ["h", "w", 3]},
        "w * h",
    ),
    "jacobi": (
        f"{IN}u, {OUT}v, int w, int h",
        XY + "if (x < 1 || y < 1 || x >= w - 1 || y >= h - 1) return; int c = y * w + x;"
        "v[c] = u[c - 1] + u[c + 1] + u[c - w] + u[c + w];",
        {"u": ["h", "w"], "v": ["h", "w"]},
        "w * h",
    ),
    "inside_a_border": (
        f"{IN}a, {OUT}b, int w, int h, int border",
        XY + "if (x < w - border && y < h - border) b[y * w + x] = a[y * w + x];",
        {"a": ["h", "w"], "b": ["h", "w"]},
        "w * h",
    ),
    "unguarded_transpose": (
        f"{IN}a, {OUT}b",
        XY + "b[x * get_global_size(1) + y] = a[y * get_global_size(0) + x];",
        {"a": ["height", "width"], "b": ["width", "height"]},
        "width * height",
    ),
    "flat": (
        f"{IN}a, {IN}bias, {OUT}b, int rows, int cols",
        I + "if (i < rows * cols) b[i] = a[i] + bias[i % cols] + a[i / cols * cols];",
        {"a": ["cols * rows"], "bias": ["cols"], "b": ["cols * rows"]},
        "rows * cols",
    ),
    "pitch": (
        f"{IN}a, {OUT}b, int w, int h, int lda",
        XY + "if (x < w && y < h) b[y * w + x] = a[y * lda + x];",
        {"a": ["h", "max(lda, w)"], "b": ["h", "w"]},
        "w * h",
    ),
    "histogram": (
        "global const uchar *data, global int *bins, int n",
        "for (int i = get_global_id(0); i < n; i += get_global_size(0))atomic_inc(&bins[data[i]]);",
        {"data": ["n"], "bins": [256]},
        "n",
    ),
}
SPARSE = (
    f"global const int *row_start, global const int *column, {IN}x, {OUT}y, int n",
    I + "if (i >= n) return; float s = 0;"
    "for (int j = row_start[i]; j < row_start[i + 1]; j++) s += x[column[j]]; y[i] = s;",
)


def started(folder, arguments, body):
    helper = "int at(int x, int y, int w) { return y * w + x; }"
    (folder / "k.cl").write_text(f"{helper}\nkernel void k({arguments}) {{ {body} }}")
    path = tuner.init(folder / "k.cl")
    return path, tomllib.loads(path.read_text())


def shapes_in(guess):
    return {name: table["shape"] for name, table in guess["buffers"].items()}


@pytest.mark.parametrize("name", KERNELS)
def test_shapes_follow_the_subscripts_and_the_lengths_are_sane(tmp_path, name):
    arguments, body, shapes, steps = KERNELS[name]
    path, guess = started(tmp_path, arguments, body)
    assert shapes_in(guess) == shapes
    assert guess["any_size"]
    assert 10**5 < eval(steps, dict(guess["dims"])) <= 10**9
    space = catalog.resolve(path)
    for buffer in space.buffers:
        plan = space.buffer_plan(buffer, space.size().context)
        assert math.prod(plan.shape) * plan.dtype.itemsize <= 32 * 2**20


@pytest.mark.soak
@pytest.mark.parametrize("name", KERNELS)
def test_each_guess_tunes_as_it_is(device, tmp_path, name):
    path, guess = started(tmp_path, *KERNELS[name][:2])
    # At the guessed lengths a search takes seconds, so only one kernel keeps them.
    size = None if name == "grey" else {dim: min(n, 64) for dim, n in guess["dims"].items()}
    result = tuner.search(path, device=device, size=size, objective="kernel", trials=2)
    assert result.baseline.right and all(trial.right for trial in result.trials)


def test_a_subscript_from_memory_leaves_a_guess_that_says_so(tmp_path):
    path, guess = started(tmp_path, *SPARSE)
    assert shapes_in(guess) == {"row_start": ["n + 1"], "column": ["n"], "x": ["n"], "y": ["n"]}
    assert path.read_text().count("The subscripts do not tell this shape") == 2


@pytest.mark.parametrize(
    ("name", "constraints"),
    [
        ("clamped_filter", []),
        ("centred_filter", ["size % 2 == 1"]),
        ("unguarded_transpose", ["width % 16 == 0", "height % 16 == 0"]),
    ],
)
def test_what_a_shape_assumes_becomes_a_constraint(tmp_path, name, constraints):
    assert started(tmp_path, *KERNELS[name][:2])[1]["constraints"] == constraints


@pytest.mark.soak
@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("subscript", ["i + 1", "(long)i << 30"], ids=["guard band", "crash"])
def test_a_search_that_leaves_its_buffers_shows_their_shapes_and_the_grid(tmp_path, subscript):
    path, _ = started(tmp_path, f"{OUT}y, int n", I + "if (i < n) y[i] = 1;")
    source = tmp_path / "k.cl"
    source.write_text(source.read_text().replace("y[i]", f"y[{subscript}]"))
    with pytest.raises(tuner.CltuneError, match="No config worked") as raised:
        tuner.search(path, device="cpu", size=1000, objective="kernel", trials=2)
    assert "y has the shape [n] = (1000,)" in str(raised.value)
    assert "k runs with the global size (1024,) and the local size (64,)" in str(raised.value)


@pytest.mark.soak
def test_a_summary_shows_the_grid_of_a_baseline_that_left_its_buffers(device, tmp_path):
    path, _ = started(tmp_path, f"{OUT}y, int n", I + "if (i < n) y[i] = 1;")
    source = tmp_path / "k.cl"
    source.write_text(source.read_text().replace("if (i < n)", ""))
    text = path.read_text().replace("rewrite = true", "").replace('["64"]', '["WG"]')
    path.write_text(text.replace("[params]", "[params]\nWG = [64, 32]"))
    result = tuner.search(path, device=device, size=96, objective="kernel", trials=4)
    assert result.best.config == {"WG": 32}
    assert "y has the shape [n] = (96,). k runs with the global size (128,)" in " ".join(
        str(result).split()
    )
