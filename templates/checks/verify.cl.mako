## Floats are compared as integers: that needs no fp64 or fp16, and no flush to zero affects it.
<%
    words = {1: "char", 2: "short", 4: "int", 8: "long"}
    infinities = {2: "0x7c00", 4: "0x7f800000", 8: "0x7ff0000000000000L"}
%>
__kernel void differs(__global const uint *a, __global const uint *b, __global int *flag, ulong n)
{
    const size_t i = get_global_id(0);
    if (i < n && a[i] != b[i])
        *flag = 1;
}
% for dtype in dtypes:
<%
    word = ("u" if dtype.kind == "u" else "") + words[dtype.itemsize]
    most = f"{words[dtype.itemsize].upper().replace('SHORT', 'SHRT')}_MAX"
%>
  % if dtype.kind == "f":
#define IS_NAN(bits) (((bits) & ${most}) > ${infinities[dtype.itemsize]})
#define RANK(bits) ((bits) < 0 ? -((bits) & ${most}) : (bits))
#define OUTSIDE(v, low, high) (IS_NAN(low) ? !IS_NAN(v) : (RANK(v) < RANK(low)) | (RANK(v) > RANK(high)))
#define POISON(high) (IS_NAN(high) ? 0 : ${most})
  % else:
#define OUTSIDE(v, low, high) (((v) < (low)) | ((v) > (high)))
#define POISON(high) (${word})((ulong)(high) + 1)
  % endif

__kernel void poison_${dtype.name}(__global ${word} *out, __global const ${word} *high, ulong n)
{
    const size_t i = get_global_id(0);
    if (i < n)
        out[i] = POISON(high[i]);
}

__kernel void outside_${dtype.name}(__global const ${word} *out, __global const ${word} *low,
                                    __global const ${word} *high, __global int *flag, ulong n)
{
    const size_t i = get_global_id(0);
    if (i < n && OUTSIDE(out[i], low[i], high[i]))
        *flag = 1;
}

#undef IS_NAN
#undef RANK
#undef OUTSIDE
#undef POISON
% endfor
