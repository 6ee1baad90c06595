## The functions by which a line defines what C leaves undefined. `helpers` has each one's name,
## split at its underscores. They have no branches, so that they can be translated to vectors.
% for _, kind, T, *rest in helpers:
% if kind == "bits":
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
