## One of the functions that vectorised code calls. `job` says which.
<% vector, mask = f"{element}{lanes}", f"int{lanes}" %>\
% if job in ("any", "all"):
__attribute__((always_inline))
int ${name}(${mask} lanes)
{
#if defined(__clang__) && __clang_major__ >= 15 && defined(__x86_64__)
    return __builtin_reduce_${"or" if job == "any" else "and"}(lanes) < 0;
#else
    return ${job}(lanes);
#endif
}
## PoCL's vload and vstore go element by element. A stencil then takes twice as long.
% elif job == "load":
__attribute__((always_inline))
${vector} ${name}(__${space} const ${element} *from)
{
#ifdef __x86_64__
    return ((__${space} const struct __attribute__((packed)) { ${vector} all; } *)from)->all;
#else
    return vload${lanes}(0, from);
#endif
}
% elif job == "store":
__attribute__((always_inline))
void ${name}(${vector} value, __${space} ${element} *to)
{
#ifdef __x86_64__
    ((__${space} struct __attribute__((packed)) { ${vector} all; } *)to)->all = value;
#else
    vstore${lanes}(value, 0, to);
#endif
}
% elif job == "gather":
__attribute__((noinline))
${vector} ${name}(__${space} const ${element} *from, ${index} index, ${mask} active)
{
    ${vector} value = 0;
  % for lane in (f"s{each:x}" for each in range(lanes)):
    if (active.${lane}) value.${lane} = from[index.${lane}];
  % endfor
    return value;
}
% else:
__attribute__((noinline))
void ${name}(${vector} value, __${space} ${element} *to, ${index} index, ${mask} active)
{
  % for lane in (f"s{each:x}" for each in range(lanes)):
    if (active.${lane}) to[index.${lane}] = value.${lane};
  % endfor
}
% endif
