"""Right and subtly wrong kernels, with their references and several kinds of data.

A body sees the inputs `x` and `w`, the output `y`, its index `i`, and `n`, the length of `x`.
"""

import numpy as np
from kernel_family import Family
from scipy import ndimage, special


def total(term, start="0", stop="n", step="j++", kind="float"):
    return f"{kind} s = 0; for (int j = {start}; j < {stop}; {step}) s += {term};"


def blocked(term, block):
    inner = total(term, "b", f"min(b + {block}, n)")
    return (
        f"float all = 0; for (int b = 0; b < n; b += {block}) {{ {inner} all += s; }} y[0] = all;"
    )


KAHAN = """float s = 0, c = 0;
    for (int j = 0; j < n; j++) { float d = x[j] - c, t = s + d; c = (t - s) - d; s = t; }
    y[0] = s;"""
SUMS = {
    "in order": total("x[j]") + "y[0] = s;",
    "backwards": total("x[n - 1 - j]") + "y[0] = s;",
    "in blocks": blocked("x[j]", 128),
    "compensated": KAHAN,
}
SCANS = {
    "in order": "float s = 0; for (int j = 0; j < n; j++) y[j] = s += x[j];",
    "in blocks": """float before = 0, s = 0;
        for (int j = 0; j < n; j++) {
            if (j % 256 == 0) { before += s; s = 0; }
            y[j] = before + (s += x[j]);
        }""",
}
WRONG_SCANS = {
    "exclusive": "float s = 0; for (int j = 0; j < n; j++) { y[j] = s; s += x[j]; }",
    "drops one of each 256": """float s = 0;
        for (int j = 0; j < n; j++) y[j] = s += j % 256 == 255 ? 0 : x[j];""",
}
LEFT, RIGHT = "(i ? x[i - 1] : 0)", "(i + 1 < n ? x[i + 1] : 0)"
LAPLACIANS = {
    "left to right": f"y[i] = {LEFT} - 2 * x[i] + {RIGHT};",
    "neighbours first": f"y[i] = ({LEFT} + {RIGHT}) - 2 * x[i];",
    "two differences": f"y[i] = ({LEFT} - x[i]) + ({RIGHT} - x[i]);",
}
WRONG_LAPLACIANS = {
    "clamps the edge": "y[i] = x[max(i - 1, 0)] - 2 * x[i] + x[min(i + 1, n - 1)];",
    "weight 2.0001": f"y[i] = {LEFT} - 2.0001f * x[i] + {RIGHT};",
}
PRODUCT = "x[i / 256 * 256 + j] * w[j * 256 + i % 256]"
HALF_X, HALF_W = "vload_half(i, x)", "vload_half(i, w)"


def laplacian(x, w):
    padded = np.pad(x, 1)
    return padded[:-2] - 2 * x + padded[2:]


def softmax(x, w):
    powers = np.exp(x.reshape(-1, 100) - x.reshape(-1, 100).max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def fourier(x, w):
    return np.fft.fft(x).real


FAMILIES = [
    Family(
        "sum",
        lambda x, w: x.sum(),
        ("uniform", "normal", "two decimals", "sine", "offset"),
        SUMS,
        {
            "drops the last 16": total("x[j]", stop="n - 16") + "y[0] = s;",
            "counts 8 twice": total("x[j] * (1 + (j >= n - 8))") + "y[0] = s;",
        },
        n=10_007,
        outputs=1,
    ),
    Family(
        "sum of equal values",
        lambda x, w: x.sum(),
        ("constant",),
        SUMS,
        {"drops the last 16": total("x[j]", stop="n - 16") + "y[0] = s;"},
        n=10_007,
        outputs=1,
    ),
    Family(
        "long sum",
        lambda x, w: x.sum(),
        ("uniform", "two decimals", "offset", "whole"),
        SUMS,
        {"drops 1%": total("x[j]", stop="n - n / 100") + "y[0] = s;"},
        n=1_000_003,
        outputs=1,
    ),
    Family(
        "dot product",
        lambda x, w: x @ w,
        ("uniform", "normal", "sine"),
        {"in order": total("x[j] * w[j]") + "y[0] = s;", "in blocks": blocked("x[j] * w[j]", 64)},
        {"drops the last 7": total("x[j] * w[j]", stop="n - 7") + "y[0] = s;"},
        n=10_007,
        outputs=1,
    ),
    Family(
        "double sum",
        lambda x, w: x.sum(),
        ("uniform", "normal", "constant"),
        {"in order": total("x[j]", kind="double") + "y[0] = s;"},
        {
            "adds in float": total("x[j]") + "y[0] = s;",
            "drops the last": total("x[j]", stop="n - 1", kind="double") + "y[0] = s;",
        },
        outputs=1,
        dtype="float64",
    ),
    Family(
        "double sum of floats",
        lambda x, w: x.sum(),
        ("uniform", "normal"),
        {"in order": total("x[j]", kind="double") + "y[0] = s;"},
        {"adds in float": blocked("x[j]", 128)},
        outputs=1,
        out_dtype="float64",
    ),
    Family(
        "prefix sum",
        lambda x, w: np.cumsum(x),
        ("uniform", "normal", "two decimals", "sine", "constant"),
        SCANS,
        WRONG_SCANS,
        n=1_000_000,
        items=1,
    ),
    Family(
        "prefix sum against float64",
        lambda x, w: np.cumsum(x, dtype=float),
        ("uniform", "normal", "sine"),
        SCANS,
        WRONG_SCANS,
        n=200_000,
        items=1,
    ),
    Family("Laplacian", laplacian, ("sine", "uniform", "offset"), LAPLACIANS, WRONG_LAPLACIANS),
    Family(
        "Laplacian against SciPy",
        lambda x, w: ndimage.correlate1d(x, [1, -2, 1], mode="constant"),
        ("sine", "uniform", "whole"),
        LAPLACIANS,
        WRONG_LAPLACIANS,
    ),
    Family(
        "matrix product",
        lambda x, w: x.reshape(256, 256) @ w.reshape(256, 256),
        ("uniform", "normal", "whole"),
        {"in order": total(PRODUCT, stop="256") + "y[i] = s;"},
        {
            "drops the last term": total(PRODUCT, stop="255") + "y[i] = s;",
            "10-bit operands": total(f"as_float(as_int({PRODUCT}) & ~0x1fff)", stop="256")
            + "y[i] = s;",
        },
        n=65536,
    ),
    Family(
        "variance",
        lambda x, w: x.reshape(-1, 100).var(1),
        ("uniform", "normal", "offset"),
        {
            "two passes": total("x[i * 100 + j]", stop="100")
            + "float m = s / 100; {"
            + total("pown(x[i * 100 + j] - m, 2)", stop="100")
            + "y[i] = s / 100; }"
        },
        {
            "divides by 99": total("x[i * 100 + j]", stop="100")
            + "float m = s / 100; {"
            + total("pown(x[i * 100 + j] - m, 2)", stop="100")
            + "y[i] = s / 99; }"
        },
        n=100_000,
        outputs=1000,
    ),
    Family(
        "softmax",
        softmax,
        ("normal", "-10 to 60"),
        {"no shift": total("exp(x[i / 100 * 100 + j])", stop="100") + "y[i] = exp(x[i]) / s;"},
        {
            "flushes small values": total("exp(x[i / 100 * 100 + j])", stop="100")
            + "y[i] = exp(x[i]) / s; if (y[i] < 5e-4f) y[i] = 0;"
        },
        n=100_000,
    ),
    Family(
        "Fourier transform",
        fourier,
        ("uniform", "normal", "sine"),
        {"direct": total("x[j] * cospi(2.0f * (i * j % n) / n)") + "y[i] = s;"},
        {"pi is 3.1415": total("x[j] * cos(2 * 3.1415f * (i * j % n) / n)") + "y[i] = s;"},
        n=1024,
    ),
    Family(
        "threshold",
        lambda x, w: np.where(x > 0.3, x, 0),
        ("two decimals", "uniform"),
        {"select": "y[i] = x[i] > 0.3f ? x[i] : 0;", "mask": "y[i] = x[i] * (x[i] > 0.3f);"},
        {"at 0.31": "y[i] = x[i] > 0.31f ? x[i] : 0;"},
    ),
    Family(
        "threshold at a half",
        lambda x, w: np.where(x > 0.5, x, 0),
        ("two decimals",),
        {"select": "y[i] = x[i] > 0.5f ? x[i] : 0;"},
        {"takes ties": "y[i] = x[i] >= 0.5f ? x[i] : 0;"},
    ),
    Family(
        "sum over a threshold",
        lambda x, w: x[x > 0.3].sum(),
        ("two decimals", "uniform"),
        {"in order": total("x[j] > 0.3f ? x[j] : 0") + "y[0] = s;"},
        {"at 0.31": total("x[j] > 0.31f ? x[j] : 0") + "y[0] = s;"},
        outputs=1,
    ),
    Family(
        "rounding",
        lambda x, w: np.rint(x / 2),
        ("whole",),
        {"to even": "y[i] = rint(x[i] / 2);"},
        {"away from zero": "y[i] = round(x[i] / 2);"},
    ),
    Family(
        "exp",
        lambda x, w: np.exp(x),
        ("-10 to 60", "-40 to 80", "normal"),
        {"exp": "y[i] = exp(x[i]);", "exp2": "y[i] = exp2(x[i] * M_LOG2E_F);"},
        {
            "-1000 below zero": "y[i] = x[i] < 0 ? -1000 : exp(x[i]);",
            "0.1% off below zero": "y[i] = exp(x[i]) * (x[i] < 0 ? 1.001f : 1);",
            "zero below -3": "y[i] = x[i] < -3 ? 0 : exp(x[i]);",
        },
    ),
    Family(
        "scaling",
        lambda x, w: x / 3,
        ("wide", "mostly huge", "normal"),
        {"divides": "y[i] = x[i] / 3;", "multiplies": "y[i] = x[i] * (1.0f / 3);"},
        {
            "by 0.3333": "y[i] = x[i] * 0.3333f;",
            "small values doubled": "y[i] = x[i] / (fabs(x[i]) < 2 ? 1.5f : 3);",
            "one value 0.01% off": "y[i] = x[i] / (i == 4321 ? 3.0003f : 3);",
        },
    ),
    Family(
        "axpy",
        lambda x, w: 0.7 * x + w,
        ("normal", "uniform", "wide"),
        {
            "fused": "y[i] = fma(0.7f, x[i], w[i]);",
            "apart": "volatile float p = 0.7f * x[i]; y[i] = p + w[i];",
        },
        {"a neighbour in one of 1000": "y[i] = 0.7f * x[i] + w[i + (i % 1000 == 777)];"},
    ),
    Family(
        "tanh",
        lambda x, w: np.tanh(x),
        ("normal", "uniform", "-6 to 6"),
        {"tanh": "y[i] = tanh(x[i]);", "by exp": "y[i] = 1 - 2 / (exp(2 * x[i]) + 1);"},
        {
            "rational": """float s = x[i] * x[i];
                y[i] = clamp(x[i] * (27 + s) / (27 + 9 * s), -1.f, 1.f);"""
        },
    ),
    Family(
        "GELU",
        lambda x, w: 0.5 * x * (1 + special.erf(x * 0.5**0.5)),
        ("-6 to 6", "normal"),
        {
            "erf": "y[i] = 0.5f * x[i] * (1 + erf(x[i] * M_SQRT1_2_F));",
            "erfc": "y[i] = 0.5f * x[i] * erfc(-x[i] * M_SQRT1_2_F);",
        },
        {
            "by tanh": """float t = x[i];
                y[i] = 0.5f * t * (1 + tanh(0.7978846f * (t + 0.044715f * t * t * t)));"""
        },
    ),
    Family(
        "one minus cosine",
        lambda x, w: 1 - np.cos(x),
        ("uniform", "normal", "a few near zero"),
        {"cos": "y[i] = 1 - cos(x[i]);", "half angle": "y[i] = 2 * pown(sin(x[i] / 2), 2);"},
        {"series": "float s = x[i] * x[i]; y[i] = s / 2 - s * s / 24;"},
    ),
    Family(
        "native functions",
        lambda x, w: np.exp(-x) / np.sqrt(1 + x),
        ("uniform", "two decimals"),
        {
            "native": "y[i] = native_exp(-x[i]) * native_rsqrt(1 + x[i]);",
            "half": "y[i] = half_divide(half_exp(-x[i]), half_sqrt(1 + x[i]));",
        },
        {"1% off": "y[i] = native_exp(-x[i]) * native_rsqrt(1.02f + x[i]);"},
        tolerance={"rtol": 2e-3},
    ),
    Family(
        "half",
        lambda x, w: x * w + x,
        ("uniform", "normal"),
        {"computed in float": f"vstore_half({HALF_X} * {HALF_W} + {HALF_X}, i, y);"},
        {"1% off": f"vstore_half(1.01f * ({HALF_X} * {HALF_W} + {HALF_X}), i, y);"},
        dtype="float16",
    ),
    Family(
        "half row sums",
        lambda x, w: x.reshape(-1, 100).sum(1),
        ("uniform", "normal"),
        {
            "added in float": total("vload_half(i * 100 + j, x)", stop="100")
            + "vstore_half(s, i, y);"
        },
        {
            "drops the last": total("vload_half(i * 100 + j, x)", stop="99")
            + "vstore_half(s, i, y);"
        },
        n=100_000,
        outputs=1000,
        dtype="float16",
    ),
    Family(
        "gradient of bytes",
        lambda x, w: ndimage.correlate1d(x / 255, [-1 / 3, 0, 1 / 3], mode="constant"),
        ("whole",),
        {"scaled first": f"y[i] = {RIGHT} / 255.0f / 3 - {LEFT} / 255.0f / 3;"},
        {"by 256": f"y[i] = {RIGHT} / 256.0f / 3 - {LEFT} / 256.0f / 3;"},
        dtype="uint8",
        out_dtype="float32",
    ),
]
