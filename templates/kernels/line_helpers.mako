## The functions by which a line defines what C leaves undefined. `helpers` has each one's name,
## split at its underscores. They avoid branches, so that they become quick code for vectors.
<%namespace name="edges" file="borders.mako"/>\
% for _, kind, T, *rest in helpers:
% if kind == "resolve":
${edges.resolver(border).replace("resolve(", "cltune_resolve_int(")}
% elif kind == "narrow":
// An int that stands for the same element of an axis of n.
int cltune_narrow_${T}(${T} i, int n)
{
  % if border in ("constant", "nearest"):
    return (int)(i >= (${T})n ? n : ${"i < 0 ? -1 : " if T == "long" else ""}i);
  % else:
    return (int)(i % (${T})${dict(wrap="n", reflect="(2L * n)", mirror="max(2L * n - 2, 1L)")[border]});
  % endif
}
## PoCL converts a vector of halves lane by lane. This arithmetic it does on all lanes at once.
% elif kind == "unpack":
float cltune_unpack_half(ushort bits)
{
  % if is_cpu:
    const uint size = bits & 0x7fff, sign = (uint)(bits & 0x8000) << 16;
    const uint normal = (size << 13) + (size >= 0x7c00 ? 0x70000000u : 0x38000000u);
    return as_float(sign | (size < 0x400 ? as_uint((float)(int)size * 0x1p-24f) : normal));
  % else:
    return vload_half(0, (const half *)&bits);
  % endif
}
% elif kind == "pack":
ushort cltune_pack_half(float v)
{
  % if is_cpu:
    const uint size = as_uint(v) & 0x7fffffff, sign = as_uint(v) >> 16 & 0x8000;
    // Beside 0.5, a float has the steps of a subnormal half. Both ways round ties to even.
    const uint subnormal = as_uint(fabs(v) + 0.5f) - 0x3f000000;
    const uint normal = min((size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00u);
    return (ushort)(sign | (size > 0x7f800000 ? 0x7e00u : size < 0x38800000 ? subnormal : normal));
  % else:
    ushort bits;
    vstore_half_rte(v, 0, (half *)&bits);
    return bits;
  % endif
}
% elif kind == "odd":
// An inexact result gets an odd last bit. Rounding that to a half is then as good as rounding v.
float cltune_odd_float(double v)
{
    const float nearest = (float)v;
    const int bits = as_int(nearest), step = fabs(v) > fabs((double)nearest) ? 1 : -1;
    return as_float((double)nearest == v || (bits & 1) ? bits : bits + step);
}
% elif kind == "bits":
<% (real,) = rest %>\
${T} cltune_bits_${T}_${real}(${real} v)
{
    return (${T})(fabs(v) < 0x1p${31 if T == "int" else 63}f ? v : 0);
}
% elif kind == "to":
<%
    (real,) = rest
    bits = {"int": 31, "long": 63, "ulong": 64}[T]
%>\
${T} cltune_to_${T}_${real}(${real} v)
{
    const ${real} low = ${"0.0" if T == "ulong" else f"-0x1p{bits}"}f, high = 0x1p${bits}f;
    const ${T} inside = (${T})(v >= low && v < high ? v : 0);
    return v >= high ? ${T.upper()}_MAX : ${"" if T == "ulong" else f"v < low ? {T.upper()}_MIN : "}inside;
}
% elif kind in ("quotient", "remainder"):
<% is_signed = not T.startswith("u") %>\
${T} cltune_${kind}_${T}(${T} a, ${T} b)
{
    const ${T} divisor = b == 0${" || b == -1" * is_signed} ? 1 : b;
  % if kind == "remainder":
    return a % divisor;
  % elif is_signed:
    const ${T} quotient = a / divisor;
    return b == 0 ? 0 : b == -1 ? (${T})(0 - (u${T})a) : quotient;
  % else:
    const ${T} quotient = a / divisor;
    return b == 0 ? 0 : quotient;
  % endif
}
% elif kind == "order":
int cltune_order_ulong(ulong a, long b)
{
    return b < 0 || a > (ulong)b ? 1 : a < (ulong)b ? -1 : 0;
}
% elif kind == "smoothstep":
${T} cltune_smoothstep_${T}(${T} low, ${T} high, ${T} v)
{
    const ${T} share = (v - low) / (high - low), t = share > 1 ? 1 : share > 0 ? share : 0;
    return t * t * (3 - 2 * t);
}
% else:
${T} cltune_${kind}_${T}(${T} a, ${T} b)
{
  % if is_cpu:
    // A CPU's own may give either zero for 0 and -0.
    return a ${"<" if kind == "fmin" else ">"} b || b != b ? a : b;
  % else:
    return ${kind}(a, b);
  % endif
}
% endif

% endfor
